"""leanadam's optimizers as values of fairseq's `--optimizer`.

Importing this is all it takes, before fairseq or after it, as `--user-dir` does. It imports neither fairseq nor torch.
"""

from leanadam_fairseq import on_import

on_import.install()

__all__: list[str] = []
