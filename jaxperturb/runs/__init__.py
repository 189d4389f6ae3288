"""Streaming a data set through a method into a run folder, with its journal and report."""
