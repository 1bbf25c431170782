"""From a command's options to the owner's model and its data."""

from holdback.core.option_groups import LoadOptions
from holdback.core.progress import Progress
from holdback.data import Corpus, check_sources, load_corpus
from holdback.data.options import DataOptions
from holdback.model.opening import Model, open_model


def open_victim(name: str, loading: LoadOptions, data: DataOptions, progress: Progress) -> Model:
    # A mistyped data file should not cost a model's download.
    check_sources(data.sources, data.reading)
    progress.note(f"Opening {name}")
    return open_model(name, loading)


def read_corpus(data: DataOptions, victim: Model, *, seed: int, rows: int, token_limit: int | None = None) -> Corpus:
    corpus = load_corpus(
        data.sources,
        victim.tokenizer,
        rows=rows,
        max_tokens=victim.row_limit(data.max_tokens),
        seed=seed,
        options=data.reading,
        token_limit=token_limit,
    )
    victim.check_rows(example.ids for example in corpus.examples)
    return corpus
