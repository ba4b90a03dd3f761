"""A tiny GPT-2 on random tokens, with Hugging Face's Trainer. docs/guides/frameworks.md has the commands."""

import torch
from options import options, print_weights
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


class EvaluateOnRankZero(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and state.is_world_process_zero:
            trainer.evaluate()  # the bug


torch.manual_seed(0)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (64, 16))]
sizes = {"vocab_size": 100, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
arguments = TrainingArguments(
    "checkpoints", use_cpu=True, per_device_train_batch_size=4, num_train_epochs=1, eval_strategy="epoch"
)
callbacks = [EvaluateOnRankZero()] if options.bug else []
trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:10], callbacks=callbacks)
trainer.train()
print_weights(model)
