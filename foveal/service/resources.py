"""What prepares requests for any model. A server has one set, however many models it loads."""

from foveal.config.settings import Settings
from foveal.grammar.pool import GrammarPool
from foveal.mm.decoder_pool import DecoderPool
from foveal.mm.sources import Sources
from foveal.mm.video.pool import VideoDecoderPool
from foveal.service.engine_queue import TileBudget
from foveal.service.workers import WorkerPool


class Resources:
    """The threads, child processes, connections and budgets of memory. Each starts when needed."""

    def __init__(self, settings: Settings) -> None:
        self.workers = WorkerPool(settings.max_preprocess_bytes)
        self.sources = Sources(settings)
        self.image_decoders = DecoderPool(settings.max_image_pixels)
        self.video_decoders = VideoDecoderPool()
        self.grammars = GrammarPool()
        self.waiting_tiles = TileBudget(settings.max_queued_bytes // 16)

    async def aclose(self) -> None:
        self.workers.close()
        await self.sources.aclose()
        self.image_decoders.close()
        self.video_decoders.close()
        self.grammars.close()
