"""Chooses each layer's product by timing the candidates on this CPU.

A CPU's flags do not say which is fastest: the same bfloat16 instruction doubles the rate of AMD's
cores, and lowers that of Intel's.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from foveal.config.quantization import AT_LOAD, BITS
from foveal.errors import ConfigError
from foveal.kernels.cpu import encoder_attention, onednn, products, rates
from foveal.kernels.cpu.dispatch import Run
from foveal.kernels.cpu.linear import PackedLinear
from foveal.kernels.cpu.products import MIN_ONEDNN_ROWS, Choice, Product
from foveal.kernels.cpu.rates import Rates, RateStore
from foveal.kernels.quantization import quantize
from foveal.kernels.segments import Segments
from foveal.kernels.weights import Dense, Weight, select_outputs

logger = logging.getLogger(__name__)

# A candidate has to beat the first by this much, so that noise seldom decides.
_MARGIN = 1.2
# Smaller work is over too soon to time, or to matter.
_MIN_WEIGHTS = 2**17
_MIN_HEAD_DIM = 64
# The work that is timed.
_NUM_ROWS = 384
_OUTPUTS_PER_THREAD = 512
_NUM_PATCHES = 1024
_MODE_SIDE = 2560  # of the square weight on which the modes are compared

_EXACT = "the default"
_MODES = {
    _EXACT: (torch.float32, None),
    "--dtype bfloat16": (torch.bfloat16, None),
    "--quantization int8": (torch.float32, AT_LOAD["int8"]),
}


class _Trial(NamedTuple):
    """Some work that every candidate can do."""

    run: Callable[[Product], Tensor]
    num_operations: int


class Tuner:
    """Chooses among the products that keep a mode's precision. Each shape is timed only once.

    `setting` is auto, or else "vector" or "onednn", which choose without timing.
    """

    def __init__(self, run: Run, dtype: torch.dtype, is_approximate: bool, setting: str) -> None:
        if setting == "onednn":
            _require_onednn(is_approximate)
        self._run = run
        self._dtype = dtype
        self._is_approximate = is_approximate
        self._setting = setting
        self._store = RateStore()
        self._choices: dict[str, Choice] = {}  # by their work's name

    def choose_for_linear(self, linear: PackedLinear, weights: Sequence[Weight]) -> Choice:
        is_packed = linear.format in BITS
        may_round = self._dtype == torch.bfloat16 or (self._is_approximate and is_packed)
        candidates = products.list_for_linear(linear.format, linear.is_rotated, may_round)
        first = weights[0]
        num_outputs, num_inputs = first.shape
        if num_outputs * num_inputs < _MIN_WEIGHTS:
            choice = self._choose_untimed(candidates)
        else:
            num_rows = MIN_ONEDNN_ROWS if len(weights) > 1 else _NUM_ROWS
            kind = linear.format
            if not isinstance(first, Dense):
                kind += f" in groups of {first.group_size}"
            name = f"{num_rows} rows by {num_inputs} x {num_outputs} {kind}"
            make_trial = partial(self._make_linear_trial, first, self._dtype, num_rows)
            choice = self._choose(name, candidates, make_trial)
        if is_packed and choice.few_rows is Product.BFLOAT16:
            # Rounding codes to bfloat16 costs more than it saves, unless many rows share the work.
            return choice._replace(few_rows=Product.FLOAT32)
        return choice

    def choose_for_attention(self, head_dim: int) -> Product:
        may_round = self._dtype == torch.bfloat16 or self._is_approximate
        candidates = products.list_for_attention(may_round)
        if head_dim < _MIN_HEAD_DIM:
            return self._choose_untimed(candidates).many_rows
        name = f"attention with heads of {head_dim}"
        make_trial = partial(self._make_attention_trial, head_dim)
        return self._choose(name, candidates, make_trial).many_rows

    def time_modes(self) -> None:
        """Times every product of the default mode and of the faster ones, on one large layer."""
        generator = torch.Generator().manual_seed(0)
        matrix = torch.randn(_MODE_SIDE, _MODE_SIDE, generator=generator).bfloat16()
        runs: dict[tuple[str, Product], Callable[[], object]] = {}
        for flag, (dtype, scheme) in _MODES.items():
            weight = quantize(matrix, scheme) if scheme else Dense(matrix)
            candidates = products.list_for_linear(
                weight_format=scheme.format if scheme else "bfloat16",
                is_rotated=scheme is not None,
                may_round=dtype == torch.bfloat16,
            )
            trial = self._make_linear_trial(weight, dtype, _NUM_ROWS)
            for product in _find_correct(trial, candidates):
                runs[flag, product] = partial(trial.run, product)
        with self._store.locked():
            found = rates.measure(runs, trial.num_operations)
            for flag in _MODES:
                mode = {product: rate for (name, product), rate in found.items() if name == flag}
                self._store.put(flag, mode)

    def find_faster_flags(self) -> dict[str, float] | None:
        """Returns the flags that `time_modes` has found faster, the fastest first, or else None."""
        stored = self._store.rates
        if not all(stored.get(flag) for flag in _MODES):
            return None
        exact_rate = stored[_EXACT][_fastest(stored[_EXACT])]
        gains = {}
        for flag in _MODES:
            product = _fastest(stored[flag])
            if product not in stored[_EXACT]:  # or the gain would only be noise
                gains[flag] = stored[flag][product] / exact_rate
        ranked = sorted(gains, key=gains.__getitem__, reverse=True)
        return {flag: gains[flag] for flag in ranked if gains[flag] > _MARGIN}

    def describe(self) -> list[str]:
        """Returns a line for each kind of work that has been timed, with its product first."""
        lines = ["G operations a second for each mode, and for each layer that has been loaded:"]
        for name, found in self._store.rates.items():
            chosen = _fastest(found)
            others = [f"{kind} {rate / 1e9:.0f}" for kind, rate in found.items() if kind != chosen]
            against = f" (against {', '.join(others)})" if others else ""
            lines.append(f"{name}: {chosen} {found[chosen] / 1e9:.0f}{against}")
        if self._store.path:
            lines.append(f"If they were timed on a busy machine, delete {self._store.path}")
        return lines

    def _choose_untimed(self, candidates: list[Product]) -> Choice:
        many_rows = candidates[0]
        if self._setting == "onednn":
            many_rows = next((product for product in candidates if product.is_onednn), many_rows)
        return Choice(candidates[0], many_rows)

    def _choose(
        self, name: str, candidates: list[Product], make_trial: Callable[[], _Trial]
    ) -> Choice:
        if self._setting != "auto" or len(candidates) == 1:
            return self._choose_untimed(candidates)
        if Product.ONEDNN_SPLIT in candidates:
            name += ", exactly"
        if name not in self._choices:
            self._choices[name] = self._choose_by_rates(name, candidates, make_trial)
        return self._choices[name]

    def _choose_by_rates(
        self, name: str, candidates: list[Product], make_trial: Callable[[], _Trial]
    ) -> Choice:
        if list(self._store.rates.get(name, {})) != candidates:
            with self._store.locked():
                if list(self._store.rates.get(name, {})) != candidates:
                    trial = make_trial()
                    if not trial.run(candidates[0]).isfinite().all():  # the warm-up reports it
                        return self._choose_untimed(candidates)
                    self._store.put(name, _time(trial, candidates))
        found = self._store.rates[name]
        vector_rates = {product: rate for product, rate in found.items() if not product.is_onednn}
        choice = Choice(few_rows=_fastest(vector_rates), many_rows=_fastest(found))
        # The start-up check has loaded only the first candidate's code, and no request should wait.
        others = set(choice) - {candidates[0]}
        if others:
            trial = make_trial()
            for product in others:
                trial.run(product)
        return choice

    def _make_linear_trial(self, weight: Weight, dtype: torch.dtype, num_rows: int) -> _Trial:
        sample = select_outputs(weight, slice(_OUTPUTS_PER_THREAD * torch.get_num_threads()))
        linear = PackedLinear([sample], None, dtype, self._run)
        num_outputs, num_inputs = sample.shape
        x = torch.randn(num_rows, num_inputs, generator=torch.Generator().manual_seed(0))

        def run(product: Product) -> Tensor:
            linear.choice = Choice(product, product)
            return linear(x)

        return _Trial(run, 2 * num_rows * num_inputs * num_outputs)

    def _make_attention_trial(self, head_dim: int) -> _Trial:
        shape = (3, _NUM_PATCHES, 2 * torch.get_num_threads(), head_dim)
        q, k, v = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        segments = Segments.of([_NUM_PATCHES], q.device)

        def run(product: Product) -> Tensor:
            scale = head_dim**-0.5
            return encoder_attention.run(self._run, product, q, k, v, segments, segments, scale)

        return _Trial(run, 4 * q.numel() * _NUM_PATCHES)


def _require_onednn(is_approximate: bool) -> None:
    """Refuses a choice of oneDNN that no layer could follow. `--quantization` makes int8 ones."""
    if onednn.supports("bfloat16") or (is_approximate and onednn.supports("int8")):
        return
    raise ConfigError(
        "--cpu-products onednn needs a CPU with AVX-512 BF16, or AVX-512 VNNI with --quantization, "
        "and torch's build for Linux with no lower ONEDNN_MAX_CPU_ISA; use --cpu-products auto."
    )


def _find_correct(trial: _Trial, candidates: list[Product]) -> list[Product]:
    """Returns the first candidate, and the others whose results agree with it."""
    first, *others = candidates
    expected = trial.run(first)
    correct = [first]
    for product in others:
        error = (trial.run(product) - expected).norm()
        if error <= max(product.error, first.error) * expected.norm():
            correct.append(product)
        else:
            logger.warning("The %s product is wrong on this CPU, and is not used.", product)
    return correct


def _time(trial: _Trial, candidates: list[Product]) -> Rates:
    """Returns each candidate's rate, or zero if it is wrong. An upset is timed a second time."""
    runs = {product: partial(trial.run, product) for product in _find_correct(trial, candidates)}
    found = rates.measure(runs, trial.num_operations)
    if _fastest(found) is not candidates[0]:
        again = rates.measure(runs, trial.num_operations)
        found = {product: max(rate, again[product]) for product, rate in found.items()}
    return dict.fromkeys(candidates, 0.0) | found


def _fastest(found: Rates) -> Product:
    """Returns the first product, unless a later one is clearly faster."""
    first = next(iter(found))
    best = max(found, key=found.__getitem__)
    return best if found[best] > _MARGIN * found[first] else first
