"""What a request runs under, whichever route it came by."""

from dataclasses import dataclass

from foveal.protocol.lora import Lora


@dataclass
class Scope:
    """It is filled in once the request has been read, and before it is asked to do anything."""

    lora: Lora | None = None
    tenant: str = ""  # requests share cached prefixes and images only with the same one
