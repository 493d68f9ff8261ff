"""The real tables with Lightning's weight averaging added to our run, and to none of the alternatives."""

from functools import partial

from benchmarks import accuracy_tables

cases = accuracy_tables.cases
alternatives = accuracy_tables.alternatives
measure = partial(accuracy_tables.measure, averaged=True)
report = partial(accuracy_tables.report, share=0.65)
