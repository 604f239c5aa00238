"""QLoRA or LoRA fine-tuning with TRL, as its users write it. It knows nothing of leanadam."""

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser

model_args, training_args = TrlParser((ModelConfig, SFTConfig)).parse_args_and_config()

quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
model = AutoModelForCausalLM.from_pretrained(
    model_args.model_name_or_path, quantization_config=quantization if model_args.load_in_4bit else None
)
sums = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(8) for b in range(8)]

trainer = SFTTrainer(
    model=model,
    args=training_args,
    train_dataset=Dataset.from_list(sums),
    processing_class=AutoTokenizer.from_pretrained(model_args.model_name_or_path),
    peft_config=LoraConfig(r=model_args.lora_r, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
print("Layers:", *sorted({type(module).__qualname__ for module in trainer.model.modules()}))
trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
