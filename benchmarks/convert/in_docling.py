"""Converts PDFs with Docling's own pipeline. It runs in an environment that has docling.

python benchmarks/convert/in_docling.py DTYPE OUTPUT PDF...
"""

import os
import sys
import time
from pathlib import Path

from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import TransformersVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline


def main(dtype: str, output: str, *paths: str) -> None:
    engine = TransformersVlmEngineOptions(torch_dtype=dtype, compile_model=False)
    options = VlmPipelineOptions(
        vlm_options=VlmConvertOptions.from_preset("granite_docling", engine_options=engine),
        accelerator_options=AcceleratorOptions(num_threads=len(os.sched_getaffinity(0))),
    )
    pdf = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
    converter = DocumentConverter(format_options={InputFormat.PDF: pdf})
    converter.initialize_pipeline(InputFormat.PDF)
    started = time.perf_counter()
    texts = [result.document.export_to_markdown() for result in converter.convert_all(paths)]
    Path(output).write_text("\n\n".join(texts))
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
