"""The patch itself. tests/distributed/test_deepspeed.py has what it refuses."""

import lightning.pytorch
import pytorch_lightning

from leanadam_lightning import under_deepspeed


def test_the_patch_is_in_both_packages_and_can_be_undone():
    strategies = [package.strategies.DeepSpeedStrategy for package in (lightning.pytorch, pytorch_lightning)]
    stock = [each.init_deepspeed.__wrapped__ for each in strategies]
    under_deepspeed.UNDO.close()
    undone = [each.init_deepspeed for each in strategies]
    under_deepspeed.extend()
    assert undone == stock
