"""Train a LoRA with the Hugging Face Trainer. Kill it at any time, and run it again to carry on.

    python examples/trainer_lora.py FOLDER_OR_URL
    torchrun --nproc-per-node 2 examples/trainer_lora.py FOLDER_OR_URL

A step holds the adapter and not its base. It needs transformers, accelerate and peft. The lines for
checkpoints are marked.
"""

import argparse
import tempfile

import peft
import torch
import transformers

import ckpt  # checkpoints


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    arguments = parser.parse_args()

    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
    lora = peft.LoraConfig(r=4, target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    counting = (torch.randint(64, (80, 1)) + torch.arange(16)) % 64
    texts = [{"input_ids": text, "labels": text} for text in counting]

    with tempfile.TemporaryDirectory() as output_dir:
        settings = transformers.TrainingArguments(
            output_dir,
            max_steps=arguments.steps,
            save_steps=arguments.save_every,
            learning_rate=0.003,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(model, settings, train_dataset=texts)
        manager = ckpt.CheckpointManager(arguments.folder)  # checkpoints
        ckpt.integrations.transformers.use_manager(trainer, manager)  # checkpoints
        trainer.train()


if __name__ == "__main__":
    main()
