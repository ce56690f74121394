"""What a request runs under, whichever route it came by."""

from dataclasses import dataclass

from foveal.protocol.lora import Lora


@dataclass
class Scope:
    """A request's adapter and tenant, which are filled in before it is asked to do anything."""

    lora: Lora | None = None
    tenant: str = ""  # requests share cached prefixes and images only with the same one
