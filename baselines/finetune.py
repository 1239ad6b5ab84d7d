"""Fine-tuning: cross-entropy on the new classes alone, with no memory. The lower bound."""

from harness.api import Step

from .linear import LinearMethod


class Finetune(LinearMethod):
    keeps = "nothing"

    def learn(self, step: Step) -> None:
        self.train_network(step)

    def work(self, step: int, images: int, exemplars: int) -> dict[str, float]:
        return {"train": 3 * self.recipe["train.epochs"] * images}
