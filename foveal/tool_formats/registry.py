"""Lists the tool formats, and finds the one that a chat template uses."""

from foveal.tool_formats import gemma, glm, hermes, llama, mistral, qwen_xml, response_template
from foveal.tool_formats.base import TemplateSample, ToolFormat

# The first that detects a template is used.
TOOL_FORMATS: list[type[ToolFormat]] = [
    hermes.HermesFormat,
    qwen_xml.QwenXmlFormat,
    gemma.GemmaFormat,
    mistral.MistralFormat,
    mistral.MistralArgsFormat,
    mistral.MistralCallIdFormat,
    llama.LlamaFormat,
    glm.GlmFormat,
    response_template.ResponseTemplateFormat,  # last, because it has no grammar
]

# What foveal asks a model for if its template has no format, or one that cannot serve a request.
DEFAULT_FORMAT = hermes.HermesFormat()


def detect_format(sample: TemplateSample) -> ToolFormat | None:
    for format_type in TOOL_FORMATS:
        tool_format = format_type.detect(sample)
        if tool_format:
            return tool_format
    return None
