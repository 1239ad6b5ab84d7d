"""Runs PyCIL's DER with its CIFAR ResNet-18, unmodified: only its module constants and its data come from here.

python benchmarks/peers/time_pycil.py CHECKOUT DEVICE EPOCHS run IMAGES.npz INCREMENT MEMORY
python benchmarks/peers/time_pycil.py CHECKOUT DEVICE EPOCHS speed STEP IMAGES
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path

import numpy as np
import torch


def configure(device, epochs, arrays, increment, memory):
    from models import der
    from utils.data import iCIFAR100

    iCIFAR100.download_data = lambda source: vars(source).update(arrays)
    iCIFAR100.class_order = np.unique(arrays["train_targets"]).tolist()
    der.init_epoch = der.epochs = epochs
    if device.type == "cpu":
        der.num_workers = 0  # Starting eight workers for each short epoch would only slow it down.
    settings = json.loads((Path(sys.path[0]) / "exps" / "der.json").read_text(encoding="utf-8"))
    sizes = {"init_cls": increment, "increment": increment, "memory_size": memory}
    return settings | sizes | {"convnet_type": "resnet18", "shuffle": False}


def whole_run(device, epochs, file, increment, memory):
    import trainer

    settings = configure(device, epochs, dict(np.load(file)), int(increment), int(memory))
    trainer.train(settings | {"device": [-1 if device.type == "cpu" else device.index or 0]})
    return {}


def speed(device, epochs, step, images):
    """Of the training loop alone: the median epoch after the first."""
    import trainer
    from models import der
    from utils.data_manager import DataManager

    step, images, seconds = int(step), int(images), []
    increment = 10 if step <= 10 else 2
    known = (step - 1) * increment
    labels = np.concatenate([np.arange(known), known + np.arange(max(images, increment)) % increment])
    pixels = np.random.default_rng(0).integers(256, size=(len(labels), 32, 32, 3), dtype=np.uint8)
    arrays = {"train_data": pixels, "train_targets": labels, "test_data": pixels[:1], "test_targets": labels[:1]}

    class TimedLoader(torch.utils.data.DataLoader):
        def __iter__(self):
            start = time.perf_counter()
            yield from super().__iter__()  # Its loop reads each batch's loss, and so waits for the device.
            if len(self.dataset) > 1:
                seconds.append((time.perf_counter() - start) / len(self.dataset))

    trainer._set_random()
    model = der.DER(configure(device, epochs, arrays, increment, 0) | {"device": [device]})
    for earlier in range(1, step):
        model._network.update_fc(earlier * increment)
    model._cur_task, model._known_classes = step - 2, known
    der.DataLoader, model.build_rehearsal_memory = TimedLoader, lambda *_: None
    model.incremental_train(DataManager("cifar100", False, 0, increment, increment))
    return {"images_per_second": 1 / statistics.median(seconds[1:])}


def main(checkout, device, epochs, mode, *sizes):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(checkout).resolve()))
    sizes = (Path(sizes[0]).resolve(), *sizes[1:]) if mode == "run" else sizes
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        chdir(folder),
        redirect_stdout(sys.stderr),
    ):
        result = {"run": whole_run, "speed": speed}[mode](torch.device(device), int(epochs), *sizes)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
