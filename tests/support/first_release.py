"""The programs whose files are in `golden/release_0.1`. They use public names only, so every version can run them."""

import torch
from torch import nn

import leanadam
from support.golden import FOLDER, digest, moments_of, values
from support.training import params_of

FILES = FOLDER / "release_0.1"
EXTRA = ("compensation", "residual", "remainder")  # what the weight modes save

# The class, the weights' dtype and the options. `state_overrides` goes by the parameter's position.
OPTIMIZERS = {
    "adam": ("Adam", torch.float32, {"amsgrad": True, "weight_decay": 0.1, "state_overrides": {0: "fp8", 2: "bf16"}}),
    "adamw_8bit": ("AdamW8bit", torch.bfloat16, {"max_grad_norm": 0.25, "seed": 5, "state_overrides": {2: "int4"}}),
    "adam_4bit_release": ("Adam4bit", torch.bfloat16, {"gradients": "release", "weights": "kahan", "backend": "torch"}),
    "adamw_fp8_offload": ("AdamWFp8", torch.float16, {"gradients": "offload", "accumulate_in": "bf16"}),
    "adamw_compressed": ("AdamWCompressed", torch.bfloat16, {"weights": "residual"}),
    "adamw_scale": ("AdamWScale", torch.bfloat16, {"kahan_sum": True, "lr": 0.5}),
    "adamw_swap": ("AdamWSwap", torch.float32, {"state": "int8", "buffer_bytes": 2**26, "state_keys": ["exp_avg"]}),
    "cpu_adam": ("CPUAdam", torch.bfloat16, {"use_fp16_stats": True, "cpu_threads": 1, "gradients": "offload"}),
    "adamw_disk": ("AdamW", torch.bfloat16, {"state": "int8", "placement": "disk", "offload_dir": "."}),
}

# What each config is given, beside SHARED.
SHARED = {"lr": 3e-4, "betas": (0.8, 0.95), "seed": 3}
CONFIGS = {
    "AdamConfig": {"state": "bf16", "amsgrad": True},
    "AdamWConfig": {"state": "int8", "placement": "disk", "offload_dir": "."},
    "Adam8bitConfig": {"block_size": 64},
    "AdamW8bitConfig": {"max_grad_norm": 1.0},
    "Adam4bitConfig": {"gradients": "release"},
    "AdamW4bitConfig": {"bf16_stochastic_round": False},
    "AdamFp8Config": {"maximize": True},
    "AdamWFp8Config": {"gradients": "offload", "accumulate_in": "bf16"},
    "AdamWCompressedConfig": {"state": "lossless_bf16"},
    "AdamWScaleConfig": {"kahan_sum": True, "use_state_dtype": "float16"},
    "AdamWSwapConfig": {"state_keys": ("exp_avg",), "buffer_bytes": 2**26},
    "CPUAdamConfig": {"use_fp16_stats": True, "cpu_threads": 1},
}


def make_weights(dtype, shapes=((16, 256), (33,), (64, 64))):
    return nn.ParameterList(values(shape, 10 + index, dtype) for index, shape in enumerate(shapes))


def make_optimizer(name):
    kind, dtype, options = OPTIMIZERS[name]
    params = list(make_weights(dtype))
    overrides = {params[position]: state for position, state in options.get("state_overrides", {}).items()}
    groups = [{"params": params[:1]}, {"params": params[1:], "betas": (0.8, 0.9)}]
    return getattr(leanadam, kind)(groups, **{"lr": 2**-4} | options | {"state_overrides": overrides})


def make_dcp_run():
    """Blocks in rows, flat blocks, lossless pages and fp32 state are each saved in a way of their own."""
    model = make_weights(torch.bfloat16, [(16, 256), (586, 7), (64, 64), (33,)])
    return model, leanadam.AdamW8bit(model.parameters(), weights="kahan", state_overrides={model[2]: "lossless_bf16"})


def make_lightning_class():
    import lightning

    import leanadam_lightning

    class Module(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters()
            self.weights = make_weights(torch.float32, [(16, 256), (33,)])

        def training_step(self, batch):
            return loss_of(self.weights, self.global_step)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(2))

        def configure_optimizers(self):
            return leanadam_lightning.configure_optimizers(self, self.hparams.config, warmup_steps=4)

    return Module


def loss_of(params, number):
    return sum((param * values(param.shape, number + 1, param.dtype)).sum().float() for param in params)


def take_step(optimizer, number, used=slice(None)):
    loss_of(params_of(optimizer)[used], number).backward()
    optimizer.step()
    optimizer.zero_grad()


def contents(optimizer):
    """All that a file must bring back."""
    state_dict = optimizer.state_dict()
    return {
        "weights": digest(params_of(optimizer)),
        "moments": moments_of(optimizer),
        "param_groups": [group | {"params": len(group["params"])} for group in state_dict["param_groups"]],
        "codings": [(entry["format"], entry["weights"]) for entry in state_dict["state"].values()],
        "extra_bits": [digest([entry[key]]) for entry in state_dict["state"].values() for key in EXTRA if key in entry],
    }


def sample(optimizer):
    """Every 16th weight, which is enough to recognise a step."""
    return torch.cat([param.detach().flatten()[::16].float() for param in params_of(optimizer)])
