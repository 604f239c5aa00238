import torch
import transformers


def make_model():
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=128, n_positions=16, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def make_arguments(folder, kind=transformers.TrainingArguments, **arguments):
    fixed = {"max_steps": 6, "save_steps": 3, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    return kind(str(folder), **fixed | arguments)


def rows():
    ids = torch.randint(32, (32, 16), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def make_trainer(folder, model=None, **arguments):
    return transformers.Trainer(model or make_model(), make_arguments(folder, **arguments), train_dataset=rows())
