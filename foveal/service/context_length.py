"""The errors for a prompt that does not fit the model's context."""

from foveal.errors import RequestError

MAX_CONTEXTS_COUNTED = 4  # counting stops once the images or the text fill this many contexts


def context_exceeded(
    found: str, max_model_len: int, remedy: str, param: str | None = None
) -> RequestError:
    # Agent frameworks look for these words, and some for the plain number, to shorten a chat.
    return RequestError(
        f"{found}; this model's maximum context length is {max_model_len} tokens. {remedy}.",
        param=param,
        code="context_length_exceeded",
    )


def prompt_too_long(
    num_tokens: int, image_tokens: list[int], max_model_len: int, param: str, text_remedy: str
) -> RequestError:
    """Returns the error for a whole prompt. `image_tokens` has each image's count."""
    found = f"the prompt has {num_tokens:,} tokens"
    if image_tokens:
        noun = "images" if len(image_tokens) > 1 else "image"
        found += f" ({sum(image_tokens):,} from {len(image_tokens)} {noun})"
    if num_tokens == max_model_len:
        found += ", which leaves no room for an answer"
    remedy = text_remedy
    if 2 * sum(image_tokens) > num_tokens:
        remedy = 'Send fewer images, or set detail to "low"'
    return context_exceeded(found, max_model_len, remedy, param)
