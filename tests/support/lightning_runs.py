import lightning

import leanadam_lightning
from support.networks import make_network


def make_module(optimizer="adamw_8bit", package=lightning, **options):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = make_network()

        def training_step(self, batch):
            return (self.network(batch) - batch).float().square().mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return leanadam_lightning.configure_optimizers(self, optimizer, **options)

    return Module()


def make_trainer(package=lightning, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(**quiet | {"accelerator": "cpu", "max_epochs": 2, "num_sanity_val_steps": 0} | options)
