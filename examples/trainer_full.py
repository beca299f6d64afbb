"""Train with the Hugging Face Trainer. Kill it at any time, and run it again to carry on.

    python examples/trainer_full.py FOLDER_OR_URL
    torchrun --nproc-per-node 2 examples/trainer_full.py FOLDER_OR_URL

It needs transformers and accelerate. The lines for checkpoints are marked.
"""

import argparse
import tempfile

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
    model = transformers.LlamaForCausalLM(config)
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
