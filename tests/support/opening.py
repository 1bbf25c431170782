"""A command's model and rows, as the command itself opens them."""

from holdback.core.progress import SILENT
from holdback.model.inputs import open_victim, read_corpus


def victim_of(options):
    return open_victim(options.model, options.loading.with_base(options.base), options.data, SILENT)


def examples_of(options, victim, rows):
    return read_corpus(options.data, victim, seed=options.seed, rows=rows).examples
