"""Chooses how to compute a workload, from a cost model or from the records of tuning."""

from faltung.schedule.choice import ALGORITHMS, Choice, UnservedError, choose
from faltung.schedule.records import Cpu, Schedule

__all__ = ["ALGORITHMS", "Choice", "Cpu", "Schedule", "UnservedError", "choose"]
