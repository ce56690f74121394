"""The kinds of matrix product that a CPU has, and which of them keep a mode's precision."""

from enum import StrEnum
from typing import NamedTuple

from foveal.config.quantization import BITS
from foveal.kernels.cpu import onednn, target
from foveal.kernels.cpu.matmul import FEW_ROWS

# For each expert. Fewer would not repay expanding its whole weight.
MIN_ONEDNN_ROWS = 32


class Product(StrEnum):
    """What a product's rows are rounded to, and whose code multiplies them."""

    FLOAT32 = "vector float32"
    BFLOAT16 = "vector bfloat16"
    INT8 = "vector int8"
    ONEDNN_SPLIT = "oneDNN split"  # each number is the sum of two bfloat16
    ONEDNN_BFLOAT16 = "oneDNN bfloat16"
    ONEDNN_INT8 = "oneDNN int8"

    @property
    def is_onednn(self) -> bool:
        return self.startswith("oneDNN")

    @property
    def is_available(self) -> bool:
        if not self.is_onednn:
            return True
        return onednn.supports("int8" if self is Product.ONEDNN_INT8 else "bfloat16")

    @property
    def error(self) -> float:
        """The most that its result may be off, as a fraction of the result's norm."""
        is_exact = self in (Product.FLOAT32, Product.ONEDNN_SPLIT)
        return 1e-5 if is_exact else 2e-2


class Choice(NamedTuple):
    """The products of one layer. Few rows wait for memory, so they never expand a weight."""

    few_rows: Product
    many_rows: Product

    def for_batch(self, num_tokens: int, rows_per_expert: int) -> Product:
        if self.many_rows.is_onednn and rows_per_expert < MIN_ONEDNN_ROWS:
            return self.few_rows
        return self.many_rows if num_tokens > FEW_ROWS else self.few_rows


def has_bfloat16() -> bool:
    return target.has("avx512bf16")


def list_for_linear(weight_format: str, is_rotated: bool, may_round: bool) -> list[Product]:
    """Returns the products that can take a weight, beginning with the likeliest vector one.

    `may_round` says that the rows and a quantised weight's values may be rounded to bfloat16.
    """
    if is_rotated and weight_format == "int8":
        return _available(Product.INT8, Product.ONEDNN_INT8, Product.ONEDNN_BFLOAT16)
    if is_rotated:  # its groups are too short for oneDNN's int8
        return _available(Product.INT8, Product.ONEDNN_BFLOAT16)
    if may_round and (weight_format == "bfloat16" or weight_format in BITS):
        return list_for_attention(may_round)
    if weight_format == "bfloat16":
        return _available(Product.FLOAT32, Product.ONEDNN_SPLIT)
    return [Product.FLOAT32]


def list_for_attention(may_round: bool) -> list[Product]:
    """Returns the products that can take two activations, in the same order."""
    if may_round and has_bfloat16():
        return _available(Product.BFLOAT16, Product.FLOAT32, Product.ONEDNN_BFLOAT16)
    return [Product.FLOAT32]


def _available(*products: Product) -> list[Product]:
    return [product for product in products if product.is_available]
