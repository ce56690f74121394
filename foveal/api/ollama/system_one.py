"""POST /v1/systemone: questions about a state, as Ollama, vLLM and llama.cpp take them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field
from typing_extensions import TypedDict

from foveal.api.ollama import replies
from foveal.api.ollama.requests import OllamaRequest, to_parts
from foveal.api.wire_format import Endpoint, Json, RequestContext, Route
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message
from foveal.protocol.decisions import DecisionRequest, Distribution, PosedQuestion
from foveal.protocol.openai.messages import PromptOptions
from foveal.protocol.questions import Option, pose_choice, pose_predicate
from foveal.protocol.request_model import (
    AnyObject,
    ByField,
    Checked,
    Fields,
    Items,
    RequestModel,
    Unsupported,
)
from foveal.utils import validation


def _as_text(value: object, param: str) -> str:
    """Returns a string as it is, and an object or a list as JSON."""
    if isinstance(value, dict | list):
        text = validation.json_text(value, param)
        if '"data:image/' in text:
            raise RequestError(
                "has an image, which would be read as text. Send it in images.", param=param
            )
        return text
    if not isinstance(value, str):
        raise validation.wrong(value, "a string, an object or a list", param)
    return validation.string(value, param)


_Text = Annotated[str, Checked(_as_text, json_type=str | dict[str, object] | list[object])]


class NoulAnswer(TypedDict):
    type: Literal["noul"]
    noul: float  # the probability of yes


class SystemOneChoiceAnswer(TypedDict):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, float]
    confidence: float


class SystemOneScoreAnswer(TypedDict):
    type: Literal["score"]
    score: float
    legend: dict[str, str]
    probabilities: dict[str, float]
    confidence: float


class SystemOneUsage(TypedDict):
    input_tokens: int
    output_tokens: int


class SystemOneReply(TypedDict):
    model: str
    answers: dict[str, NoulAnswer | SystemOneChoiceAnswer | SystemOneScoreAnswer]
    usage: SystemOneUsage


class NoulCriteria(RequestModel):
    true: _Text = ""
    false: _Text = ""

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        unknown = [name for name in fields if name not in cls.model_fields]
        if unknown:
            raise validation.unknown_name(unknown[0], "true or false", "")


class NoulQuestion(RequestModel):
    type: Literal["noul"]
    instructions: _Text
    criteria: NoulCriteria = Field(default_factory=NoulCriteria)

    def pose(self, param: str) -> PosedQuestion:
        return pose_predicate([self.instructions], param, self.criteria.true, self.criteria.false)

    def answer(self, distribution: Distribution) -> NoulAnswer:
        return NoulAnswer(type=self.type, noul=distribution.probabilities[0])


class SystemOneChoiceQuestion(RequestModel):
    type: Literal["choice"]
    instructions: _Text
    criteria: AnyObject  # each option's description, or null

    def pose(self, param: str) -> PosedQuestion:
        where = f"{param}.criteria"
        options = [
            Option(validation.string(name, where), "" if text is None else _as_text(text, where))
            for name, text in self.criteria.items()
        ]
        return pose_choice([self.instructions], options, param, where)

    def answer(self, distribution: Distribution) -> SystemOneChoiceAnswer:
        return SystemOneChoiceAnswer(
            type=self.type,
            choice=list(self.criteria)[distribution.best],
            probabilities=dict(zip(self.criteria, distribution.probabilities, strict=True)),
            confidence=distribution.confidence,
        )


class SystemOneScoreQuestion(RequestModel):
    type: Literal["score"]
    instructions: _Text
    criteria: Items[_Text]  # the levels, lowest first

    def pose(self, param: str) -> PosedQuestion:
        options = [Option(level) for level in self.criteria]
        return pose_choice([self.instructions], options, param, f"{param}.criteria")

    def answer(self, distribution: Distribution) -> SystemOneScoreAnswer:
        return SystemOneScoreAnswer(
            type=self.type,
            score=distribution.expected_index,
            legend={str(index): level for index, level in enumerate(self.criteria)},
            probabilities={
                str(index): value for index, value in enumerate(distribution.probabilities)
            },
            confidence=distribution.confidence,
        )


_AnyQuestion = NoulQuestion | SystemOneChoiceQuestion | SystemOneScoreQuestion


class SystemOneRequest(OllamaRequest, PromptOptions):
    unsupported: ClassVar[Unsupported] = {
        "image": (),
        "options": ({},),
        "reasoning_effort": ("none",),
        "stream": (False,),
        "think": (False,),
    }

    state: _Text = ""
    images: Items[str] = ()
    questions: Mapping[str, Annotated[_AnyQuestion, ByField()]]

    @classmethod
    def prepare(cls, fields: Fields) -> None:
        if len(validation.mapping(fields.get("questions"), "questions")) > validation.MAX_ITEMS:
            raise validation.too_many_items("questions")


@dataclass(frozen=True)
class _Parsed:
    request: DecisionRequest
    questions: Mapping[str, _AnyQuestion]
    keep_alive: float | None


def _read(body: Json) -> _Parsed:
    fields = SystemOneRequest.read(body)
    message = Message("user", to_parts(fields.images, fields.state, "images"), "state")
    state = fields.with_options(Chat((message,), param="state"))
    posed = (one.pose(f"questions.{name[:64]}") for name, one in fields.questions.items())
    return _Parsed(DecisionRequest(state, tuple(posed)), fields.questions, fields.keep_alive)


async def _respond(context: RequestContext, parsed: _Parsed) -> SystemOneReply:
    replies.apply_keep_alive(context, parsed.keep_alive)
    output = await context.handle.decide(parsed.request)
    pairs = zip(parsed.questions.items(), output.answers, strict=True)
    trace = context.handle.trace
    return SystemOneReply(
        model=context.model,
        answers={name: question.answer(distribution) for (name, question), distribution in pairs},
        usage={"input_tokens": trace.prompt_tokens, "output_tokens": trace.completion_tokens},
    )


ROUTE = Route(
    Endpoint("Answer questions about a state", request=SystemOneRequest, reply=SystemOneReply),
    _read,
    _respond,
)
