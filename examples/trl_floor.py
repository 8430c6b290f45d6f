"""The floor loss in TRL's SFTTrainer. A row is a step: `vanilla`, `swapped` and `reply`, as token ids."""

from typing import Any

import torch
from trl import SFTTrainer

from tpnll.kernels.scorer import paired_nll
from tpnll.train_sft import floor_loss


class FloorTrainer(SFTTrainer):
    def __init__(self, model: Any, reference: Any, args: Any, lam: float = 0.1, **kwargs: Any) -> None:
        args.dataset_kwargs, args.remove_unused_columns = {"skip_prepare_dataset": True}, False
        super().__init__(model, args, data_collator=lambda rows: {"rows": rows}, **kwargs)
        self.reference, self.lam = reference.eval().to(self.accelerator.device), lam
        self.model_accepts_loss_kwargs = True  # the loss is already divided by the whole update's counts

    def counts(self, batches: list[dict]) -> torch.Tensor:
        """Reply tokens and steps, summed over micro-batches. Ranks take the mean, as their gradients do."""
        lengths = [len(row["reply"]) for batch in batches for row in batch["rows"]]
        counts = torch.tensor([sum(lengths), len(lengths)], dtype=torch.float32, device=self.accelerator.device)
        return self.accelerator.reduce(counts, "mean")

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, _ = super().get_batch_samples(*args, **kwargs)
        return batches, self.counts(batches)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        tokens, steps = self.counts([inputs]) if num_items_in_batch is None else num_items_in_batch
        vanilla, swapped, replies = ([row[key] for row in inputs["rows"]] for key in ("vanilla", "swapped", "reply"))
        with self.accelerator.autocast():
            with torch.no_grad():
                frozen = paired_nll(self.reference, vanilla, swapped, replies)
            nll, nll_swapped = paired_nll(model, vanilla, swapped, replies)
        sft = (nll * nll.new_tensor([len(reply) for reply in replies])).sum() / tokens
        return sft + self.lam * floor_loss(nll, nll_swapped, *frozen).sum() / steps
