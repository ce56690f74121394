"""Reads the arguments of `decide`."""

from collections.abc import Mapping, Sequence
from typing import cast

from foveal.errors import RequestError
from foveal.llm.arguments import ImageInput, Messages, as_part, is_many
from foveal.llm.questions import Question
from foveal.protocol.chat import Chat, Detail, Message
from foveal.protocol.decisions import DecisionRequest
from foveal.protocol.openai.messages import read_chat, read_detail, with_extra_fields
from foveal.protocol.request_model import with_params
from foveal.utils.validation import items, present, wrong

Subject = ImageInput | Sequence[ImageInput] | Messages
Questions = Sequence[Question | str]


def read_questions(questions: Questions) -> list[Question]:
    asked = []
    for question, param in items(questions, "questions"):
        if not isinstance(question, Question | str):
            raise wrong(question, "a string or a foveal.Question", param)
        asked.append(Question(question) if isinstance(question, str) else question)
    return asked


def read_request(
    about: Subject, questions: Sequence[Question], detail: Detail, max_image_tokens: int | None
) -> DecisionRequest:
    state = _read_state(about, read_detail(detail, "detail"))
    state = with_extra_fields(state, present({"max_image_tokens": max_image_tokens}, ""))
    posed = (question.pose(param) for question, param in with_params(questions, "questions"))
    return DecisionRequest(state, tuple(posed))


def _read_state(about: Subject, detail: Detail) -> Chat:
    values = list(about) if is_many(about) else [about]
    if not values:
        raise RequestError("is empty. Give an image, or messages.", param="about")
    if any(isinstance(value, Mapping) for value in values):
        if detail != "auto":
            raise RequestError("goes in each image's part, in messages.", param="detail")
        return read_chat({"messages": values})
    files = cast(list[ImageInput], values)
    parts = (as_part(file, detail, param) for file, param in with_params(files, "about"))
    return Chat((Message("user", tuple(parts), "about"),), param="about")
