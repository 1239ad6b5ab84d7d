"""Times the authors' training loops on generated images: python benchmarks/peers/time_authors.py CHECKOUT

Their loader, transforms, mixed precision and settings run unmodified, as in their launch script for CIFAR100-B0S10.
Steps that are not timed only grow the networks. Prints a line of JSON for each result.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from stubs import stub_if_missing

FLAGS = {
    "supernet": "--subtrainer baseline --part-enable 1 0 0 0 --batch-size 128",
    "gate": "--subtrainer logit_map --batch-size 512 --trainer metric_re --network gate_mcm_norm",
}


def make_importable(checkout):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(checkout / "src"))
    for module in ("imblearn", "imblearn.under_sampling", "jsbeautifier"):
        stub_if_missing(module)
    stub_if_missing("imblearn.over_sampling", "RandomOverSampler")
    stub_if_missing("turtle", "forward")
    stub_if_missing("easydict", "EasyDict")
    if sys.modules["easydict"].EasyDict is None:  # It only holds the settings of a phase that is not timed.
        sys.modules["easydict"].EasyDict = dict


def generated_cifar(per_class):
    pixels = np.random.default_rng(0).integers(256, size=(100 * per_class, 32, 32, 3), dtype=np.uint8)

    def split(_folder, train, transform, download):
        data = pixels if train else pixels[:100]
        return SimpleNamespace(data=data, targets=np.arange(len(data)) % 100, transform=transform)

    return split


class Stage:
    def __init__(self, checkout, flags, gpu):
        import args
        import factory

        files = [str(checkout / "conf" / name) for name in ("config_ok.yaml", "cifarbase0step10.yaml")]
        sys.argv[1:] = ["--config-files", *files, *flags.split()]
        self.cfg = args.init_cfg()
        self.cfg.gpu, self.cfg.distributed = gpu, True
        self.data = factory.create_data(self.cfg)
        self.trainer = factory.create_trainer(self.cfg, self.data)
        self.is_gate = self.cfg.trainer == "metric_re"

    def grow(self):
        data = self.data
        if self.cfg.nb_seen_classes:  # Which exemplars are kept does not change the speed, so skip herding.
            quota = self.cfg.memory_size // self.cfg.nb_seen_classes
            kept = np.concatenate([np.flatnonzero(data.targets_inc == c)[:quota] for c in np.unique(data.targets_inc)])
            data.data_memory, data.targets_memory = data.data_inc[kept], data.targets_inc[kept]
            # As a real step leaves it. Otherwise the next step would also synchronise the old branches' gradients.
            self.trainer._network.freeze("experts" if self.is_gate else "backbone")
        task, self.images, _, _ = data.new_task()
        self.cfg.new_task(task["increment"])
        self.trainer.before_task()

    def speed(self):
        import factory

        trainer, seconds = self.trainer, []
        hook, train = ("gt", trainer.metric_learning) if self.is_gate else ("et", trainer.train_experts)
        epoch = getattr(trainer, hook)

        def timed_epoch(*arguments, **keywords):
            start = time.perf_counter()
            loss = epoch(*arguments, **keywords)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            return loss

        loader = factory.create_dataloader(self.cfg, self.images, True, True, drop_last=True)
        setattr(trainer, hook, timed_epoch)
        train(loader)
        setattr(trainer, hook, epoch)
        images = len(loader) * loader.batch_size
        return {"images_per_second": images / statistics.median(seconds[1:]), "images": images, "seconds": seconds}


def measure(checkout, options):
    import factory
    import utils

    torch.cuda.set_device(options.gpu)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    utils.set_seed(1993)
    utils.make_tensorboard("log")
    factory.CIFAR100 = generated_cifar(options.per_class)
    changes = f" --epochs {options.epochs} {options.flags}"
    stages = {name: Stage(checkout, flags + changes, options.gpu) for name, flags in FLAGS.items()}
    for step in range(1, max(options.steps) + 1):
        for stage in stages.values():
            stage.grow()
        if step in options.steps:
            yield {"network": "supernet", "step": step, **stages["supernet"].speed()}
            supernet, teacher = (stage.trainer._network.der for stage in stages.values())
            teacher.load_state_dict(supernet.state_dict())
            yield {"network": "gate", "step": step, **stages["gate"].speed()}
    utils.get_tensorboard().close()
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 5, 10])
    parser.add_argument("--epochs", type=int, default=3, help="the first is not counted")
    parser.add_argument("--per-class", type=int, default=500)
    parser.add_argument("--flags", default="", help="more flags for their program")
    options = parser.parse_args()
    checkout, output = options.checkout.resolve(), sys.stdout
    make_importable(checkout)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(sys.stderr):
        for result in measure(checkout, options):
            print(json.dumps(result), file=output, flush=True)


if __name__ == "__main__":
    main()
