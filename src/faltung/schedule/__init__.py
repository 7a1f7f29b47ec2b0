"""Chooses how to compute a workload, from a cost model and without timing."""

from faltung.schedule.choice import ALGORITHMS, Choice, UnservedError, choose
from faltung.schedule.records import Cpu, Schedule

__all__ = ["ALGORITHMS", "Choice", "Cpu", "Schedule", "UnservedError", "choose"]
