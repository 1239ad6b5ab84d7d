"""What each policy draws, and what all of them promise."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from scipy import stats

from harness.data import augment as augment_module
from harness.data import autoaugment, image_edits, randaugment
from harness.data.augment import POLICIES, augment, normalise
from harness.data.image_edits import Op
from harness.errors import HarnessError

MEAN, STD = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def noise(count, side=32):
    pixels = np.random.default_rng(1).integers(1, 256, (count, side, side, 3), dtype=np.uint8)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2)


def flat(count, level, side=32):
    return torch.full((count, 3, side, side), level, dtype=torch.uint8)


def run(images, policy, seed=0, padding=0, flip=False):
    return augment(images, policy, np.random.default_rng(seed), padding=padding, flip=flip)


def key(image):
    return image.numpy().tobytes()


def assert_evenly_drawn(images, candidates):
    counts = Counter(key(image) for image in images)
    assert set(counts) == {key(candidate) for candidate in candidates}
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def assert_uniform(values, low, high):
    assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 1e-3


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("count", "side", "padding"), [(0, 32, 4), (1, 32, 4), (90, 8, 1), (90, 32, 4), (4, 224, 0)])
def test_result_is_a_channels_last_copy(policy, count, side, padding):
    images = noise(count, side)
    result = run(images, policy, padding=padding, flip=True)
    assert (result.shape, result.dtype) == (images.shape, torch.uint8)
    assert result.is_contiguous(memory_format=torch.channels_last)
    result.zero_()
    assert torch.equal(images, noise(count, side))


@pytest.mark.parametrize("policy", POLICIES)
def test_result_depends_on_the_seed_but_not_on_slices_or_layout(policy, monkeypatch):
    images = noise(200)
    expected = run(images, policy, padding=4, flip=True)
    monkeypatch.setattr(image_edits, "CPU_SLICE_PIXELS", 3 * 32 * 32)
    assert torch.equal(run(images.contiguous(), policy, padding=4, flip=True), expected)
    assert torch.equal(run(images, policy, seed=1, padding=4, flip=True), expected) == (policy == "none")


@pytest.mark.parametrize("policy", POLICIES)
def test_no_value_is_read_back_from_the_device(policy):
    """Meta tensors hold no data, so anything that would wait for a GPU raises."""
    images = run(noise(200).to("meta"), policy, padding=4, flip=True)
    assert normalise(images, MEAN, STD, torch.bfloat16).is_meta


def test_none_neither_crops_nor_flips():
    assert torch.equal(run(noise(20), "none", padding=4, flip=True), noise(20))


@pytest.mark.parametrize(("side", "padding", "flip"), [(32, 4, True), (8, 1, False), (8, 0, True)])
def test_every_crop_and_flip_is_equally_likely(side, padding, flip):
    image = noise(1, side)
    padded = torch.nn.functional.pad(image[0], [padding] * 4)
    offsets = itertools.product(range(2 * padding + 1), repeat=2)
    crops = [padded[:, top : top + side, left : left + side] for top, left in offsets]
    result = run(image.expand(3000, -1, -1, -1), "crop_flip", padding=padding, flip=flip)
    assert_evenly_drawn(result, crops + [crop.flip(2) for crop in crops if flip])


def test_origin_scales_each_image_by_its_own_factor():
    result = run(flat(4000, 200, side=4), "origin").flatten(1)
    assert (result == result[:, :1]).all()
    assert (result.min(), result.max()) == (int(200 * (1 - 63 / 255)), int(200 * (1 + 63 / 255)))
    assert_uniform((result[:, 0] + 0.5) / 200, 1 - 63 / 255, 1 + 63 / 255)


@pytest.fixture
def calls(monkeypatch):
    """The (operations, values) that the policies of `augment` apply."""
    seen = []

    def record(images, ops, values):
        seen.append((ops, values))
        image_edits.apply_ops(images, ops, values)

    monkeypatch.setattr(augment_module, "apply_ops", record)
    return seen


def test_jitter_is_three_enhancements_in_a_random_order(calls):
    images = noise(600, side=8)
    result = run(images, "jitter")
    ops, factors = (np.stack(column, axis=1) for column in zip(*calls, strict=True))
    enhancers = {
        Op.BRIGHTNESS: ImageEnhance.Brightness,
        Op.CONTRAST: ImageEnhance.Contrast,
        Op.COLOUR: ImageEnhance.Color,
    }
    assert_evenly_drawn(torch.from_numpy(ops), torch.tensor(list(itertools.permutations(enhancers))))
    assert_uniform(factors.ravel(), 0.6, 1.4)
    for index in range(20):
        expected = Image.fromarray(images[index].permute(1, 2, 0).numpy())
        for op, factor in zip(ops[index], factors[index], strict=True):
            expected = enhancers[op](expected).enhance(factor)
        assert np.array_equal(result[index].permute(1, 2, 0), expected)


def test_rotate10_tilts_by_up_to_ten_degrees_with_black_corners(calls):
    result = run(flat(1000, 200), "rotate10")
    [(ops, degrees)] = calls
    assert (ops == Op.ROTATE).all()
    assert_uniform(degrees, -10, 10)
    assert (result[np.abs(degrees) > 5, :, 0, 0] == 0).all()
    assert (result[:, :, 4:-4, 4:-4] == 200).all()


@pytest.mark.parametrize(
    ("policy", "variants"),
    [
        ("rotation", lambda image: [image.rot90(turns, (1, 2)) for turns in range(4)]),
        ("vflip", lambda image: [image, image.flip(1)]),
    ],
)
def test_turns_and_vertical_flips_follow_origin(policy, variants):
    images = noise(400)
    pairs = zip(run(images, "origin"), run(images, policy), strict=True)
    drawn = [[key(variant) for variant in variants(before)].index(key(after)) for before, after in pairs]
    assert stats.chisquare(np.bincount(drawn, minlength=len(variants(images[0])))).pvalue > 1e-3


def test_cutout_adds_to_origin_a_clipped_hole_centred_anywhere():
    images = flat(2000, 100, side=8)
    result = run(images, "cutout")
    holes = torch.zeros(8, 8, 3, 8, 8, dtype=torch.bool)
    for y, x in itertools.product(range(8), repeat=2):
        holes[y, x, :, max(y - 2, 0) : y + 2, max(x - 2, 0) : x + 2] = True
    assert_evenly_drawn(result == 0, holes.flatten(0, 1))
    assert torch.equal(result, run(images, "origin") * (result > 0))


def test_hole_is_sixteen_pixels_on_cifar():
    areas = (run(flat(200, 100), "cutout")[:, 0] == 0).sum((1, 2))
    assert areas.max() == 16 * 16


def test_randaugment_draws_two_of_fifteen_with_replacement_and_applies_each_half_the_time():
    (first, second), _ = randaugment.draw(np.random.default_rng(0), 100_000, 32, 32)
    chance = np.array([1 / 2] + [1 / 30] * 15)
    assert stats.chisquare(np.bincount(first * 16 + second), 100_000 * np.outer(chance, chance).ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("op", "centre", "reach"),
    [(Op.ROTATE, 0, 30), (Op.SHEAR_X, 0, 0.3), (Op.SHEAR_Y, 0, 0.3), (Op.TRANSLATE_X, 0, 18), (Op.TRANSLATE_Y, 0, 9)]
    + [(op, 1, 0.9) for op in (Op.BRIGHTNESS, Op.CONTRAST, Op.COLOUR, Op.SHARPNESS)],
)
def test_randaugment_signed_strengths(op, centre, reach):
    ops, values = randaugment.draw(np.random.default_rng(0), 50_000, 20, 40)
    signed = (values[ops == op] - centre) / reach
    assert (signed > 0).mean() == pytest.approx(0.5, abs=0.03)
    assert np.quantile(abs(signed), [0.1587, 0.5, 0.8413, 1]) == pytest.approx([0.85, 0.9, 0.95, 1], abs=0.005)


@pytest.mark.parametrize(
    ("op", "median", "strongest"), [(Op.SOLARISE, 26, 0), (Op.SOLARISE_ADD, 98.5, 110), (Op.POSTERISE, 1, 0)]
)
def test_randaugment_unsigned_strengths(op, median, strongest):
    ops, values = randaugment.draw(np.random.default_rng(0), 50_000, 32, 32)
    drawn = values[ops == op]
    assert np.median(drawn) == pytest.approx(median, abs=0.5)
    assert strongest in (drawn.min(), drawn.max())


def test_randaugment_applies_its_draws_bilinearly_with_grey_fill_and_no_brightness_jitter():
    images = noise(300)
    expected = images.permute(0, 2, 3, 1).clone()
    for ops, values in zip(*randaugment.draw(np.random.default_rng(0), 300, 32, 32), strict=True):
        image_edits.apply_ops(expected, ops, values, interpolation="bilinear", fill=128)
    assert torch.equal(run(images, "randaugment").permute(0, 2, 3, 1), expected)


@pytest.mark.parametrize(
    ("learned_on", "first", "second", "chance"),
    [
        ("cifar10", (Op.ROTATE, 30 * 2 / 9), (Op.TRANSLATE_X, -14), 0.7 * 0.3 / 4),
        ("cifar10", (Op.SHEAR_Y, -0.3 * 7 / 9), (Op.POSTERISE, 5), 0.2 * 0.3 / 2),
        ("cifar10", (Op.AUTOCONTRAST, 0), (Op.SOLARISE, 170), 0.9 * 0.8),
        ("imagenet", (Op.POSTERISE, 4), (Op.ROTATE, 30), 0.4 * 0.6 / 2),
        ("imagenet", (Op.SHARPNESS, 0.3), (Op.INVERT, 0), 0.4 * 0.6 / 2),
    ],
)
def test_autoaugment_draws_the_published_sub_policies(learned_on, first, second, chance):
    ops, values = autoaugment.draw(np.random.default_rng(0), learned_on, 100_000, 32, 32)
    wanted_ops, wanted_values = np.array([first, second]).T[..., None]
    hits = ((ops == wanted_ops) & np.isclose(values, wanted_values)).all(0).sum()
    assert stats.binomtest(hits, 100_000, chance / 25).pvalue > 1e-3


def test_only_the_cifar_autoaugment_cuts_a_hole():
    def share_with_black(policy):
        return (run(flat(300, 128), policy) == 0).flatten(1).any(1).float().mean()

    assert share_with_black("autoaugment") == 1
    assert share_with_black("autoaugment_imagenet") < 0.5


def test_misspelt_policy_is_named():
    with pytest.raises(HarnessError, match="Did you mean 'randaugment'"):
        run(noise(1), "randaug")


@pytest.mark.parametrize("images", [noise(2).float(), noise(2).permute(0, 2, 3, 1), noise(1)[0]])
def test_other_types_and_shapes_are_refused(images):
    with pytest.raises(ValueError, match="uint8 images of shape N x 3 x H x W"):
        run(images, "origin")
    with pytest.raises(ValueError, match="uint8 images of shape N x 3 x H x W"):
        normalise(images, MEAN, STD, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_normalise_rounds_only_once(dtype):
    images = noise(100)
    result = normalise(images, MEAN, STD, dtype)
    expected = (images / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    assert result.dtype == dtype
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(result, expected.to(dtype))


def test_autocast_changes_nothing():
    expected = run(noise(300), "randaugment")
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(run(noise(300), "randaugment"), expected)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("count", "side", "padding"), [(1000, 8, 1), (1000, 32, 4), (100, 224, 0)])
def test_cuda_agrees_with_the_cpu_and_is_never_waited_for(policy, count, side, padding):
    images = noise(count, side)
    on_device = images.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run(on_device, policy, padding=padding, flip=True)
        inputs = normalise(result, MEAN, STD, torch.float32)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.is_contiguous(memory_format=torch.channels_last)
    # A warp may round a pixel the other way, and a second operation may magnify that.
    differing = (result.cpu() != run(images, policy, padding=padding, flip=True)).float().mean()
    assert differing <= (0.005 if policy.startswith(("rand", "auto", "rotate10")) else 0)
    torch.testing.assert_close(inputs.cpu(), normalise(result.cpu(), MEAN, STD, torch.float32))
