"""The training loop that most code has: per-image transforms in a DataLoader, every branch in every batch, float32."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from harness.data.in_memory import CIFAR_MEAN, CIFAR_STD
from harness.train.backbones import build_backbone


class RandomImages(Dataset):
    def __init__(self, count):
        self.pixels = torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8).numpy()
        self.transform = transforms.Compose(
            [
                transforms.ToPILImage(),
                transforms.RandomCrop(32, padding=4),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(brightness=63 / 255),
                transforms.ToTensor(),
                transforms.Normalize(CIFAR_MEAN, CIFAR_STD),
            ]
        )

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.transform(self.pixels[index]), index % 100


def conventional_speed(bench, step, images, epochs):
    """Images/s in the median of `epochs` epochs, after one that is not counted."""
    device = bench.device
    branches = nn.ModuleList(build_backbone("resnet18", 32) for _ in range(step))
    for module in branches.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.weight, 0.8)  # Zeros run faster.
    branches.to(device)[:-1].eval().requires_grad_(False)
    head = nn.Linear(step * branches[-1].dim, 100).to(device)
    optimizer = torch.optim.SGD([*branches[-1].parameters(), *head.parameters()], lr=0.01, momentum=0.9)
    loader = DataLoader(RandomImages(images), 128, shuffle=True, num_workers=4 if device.type == "cuda" else 0)

    def epoch():
        for inputs, labels in loader:
            inputs = inputs.to(device)
            # `compute` is the plain network, without the harness's choice of precision and layout.
            logits = head(torch.cat([branch.compute(inputs) for branch in branches], dim=1))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels.to(device)).backward()
            optimizer.step()

    epoch()
    return images / bench.seconds(epoch, epochs)
