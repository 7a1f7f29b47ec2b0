"""Caffe files."""

from faltung.formats.caffe.inputs import InputShape
from faltung.formats.caffe.reader import load, recognises

__all__ = ["InputShape", "load", "recognises"]
