"""POST /v1/decisions: typed questions about an input, answered with probabilities."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from typing_extensions import TypedDict

from foveal.api.openai.conversations import join_turns
from foveal.api.openai.responses_items import (
    CustomCallItem,
    FunctionCallItem,
    FunctionOutputItem,
    InputContent,
    MessageItem,
    to_parts,
)
from foveal.api.openai.responses_reply import ResponseUsage, describe_usage
from foveal.api.paragraphs import as_paragraphs
from foveal.api.wire_format import Endpoint, Json, RequestContext, Route
from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message, Part
from foveal.protocol.decisions import DecisionRequest, Distribution, PosedQuestion
from foveal.protocol.openai.messages import PromptOptions
from foveal.protocol.questions import Option, pose_choice, pose_predicate, read_option_value
from foveal.protocol.request_model import (
    ByField,
    ByKind,
    Checked,
    Items,
    RequestModel,
    Unsupported,
    with_params,
)


class PredicateAnswer(TypedDict):
    type: Literal["predicate"]
    name: str | None
    probability: float


class ChoiceProbability(TypedDict):
    value: str | bool
    probability: float


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    probabilities: list[ChoiceProbability]
    confidence: float


class LevelProbability(TypedDict):
    value: int
    label: str
    probability: float


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    name: str | None
    score: float
    probabilities: list[LevelProbability]
    confidence: float


class DecisionReply(TypedDict):
    model: str
    answers: list[PredicateAnswer | ChoiceAnswer | ScoreAnswer]
    usage: ResponseUsage


class _Question(RequestModel):
    name: str | None = None
    instructions: InputContent

    def to_parts(self, param: str) -> tuple[Part, ...]:
        return as_paragraphs(to_parts(self.instructions, f"{param}.instructions"))


class PredicateQuestion(_Question):
    type: Literal["predicate"]

    def pose(self, param: str) -> PosedQuestion:
        return pose_predicate(self.to_parts(param), param)

    def answer(self, distribution: Distribution) -> PredicateAnswer:
        return PredicateAnswer(
            type=self.type, name=self.name, probability=distribution.probabilities[0]
        )


class Choice(RequestModel):
    value: Annotated[str | bool, Checked(read_option_value)]
    description: str = ""


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: Items[Choice]

    def pose(self, param: str) -> PosedQuestion:
        options = [Option(choice.value, choice.description) for choice in self.choices]
        return pose_choice(self.to_parts(param), options, param, f"{param}.choices")

    def answer(self, distribution: Distribution) -> ChoiceAnswer:
        return ChoiceAnswer(
            type=self.type,
            name=self.name,
            choice=self.choices[distribution.best].value,
            probabilities=[
                ChoiceProbability(value=choice.value, probability=probability)
                for choice, probability in zip(
                    self.choices, distribution.probabilities, strict=True
                )
            ],
            confidence=distribution.confidence,
        )


class Level(RequestModel):
    label: str
    description: str = ""


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: Items[Level]

    def pose(self, param: str) -> PosedQuestion:
        options = [Option(level.label, level.description) for level in self.levels]
        return pose_choice(self.to_parts(param), options, param, f"{param}.levels")

    def answer(self, distribution: Distribution) -> ScoreAnswer:
        return ScoreAnswer(
            type=self.type,
            name=self.name,
            score=distribution.expected_index,
            probabilities=[
                LevelProbability(
                    value=i, label=level.label, probability=distribution.probabilities[i]
                )
                for i, level in enumerate(self.levels)
            ],
            confidence=distribution.confidence,
        )


_AnyQuestion = PredicateQuestion | ChoiceQuestion | ScoreQuestion
_Item = Annotated[
    MessageItem | FunctionCallItem | CustomCallItem | FunctionOutputItem, ByField(default="message")
]


class DecisionsRequest(PromptOptions):
    unsupported: ClassVar[Unsupported] = {
        "images": ([],),
        "instructions": ("",),
        "messages": (),
        "reasoning_effort": ("none",),
        "stream": (False,),
        "temperature": (1,),
    }

    model: str | None = None
    input: Annotated[str | Items[_Item], ByKind("a string or a list of items")]
    questions: Items[Annotated[_AnyQuestion, ByField()]]
    prompt_cache_key: str = ""

    def to_state(self) -> Chat:
        if isinstance(self.input, str):
            items = [Message("user", to_parts(self.input, "input"), "input")]
        else:
            items = [item.to_message(param) for item, param in with_params(self.input, "input")]
        messages = (replace(one, parts=as_paragraphs(one.parts)) for one in join_turns(items))
        state = self.with_options(Chat(tuple(messages), param="input"))
        if self.prompt_cache_key and self.cache_salt:
            raise RequestError("cannot be used with cache_salt.", param="prompt_cache_key")
        return replace(state, cache_salt=self.cache_salt or self.prompt_cache_key)


@dataclass(frozen=True)
class _Parsed:
    request: DecisionRequest
    questions: list[_AnyQuestion]


def _read(body: Json) -> _Parsed:
    fields = DecisionsRequest.read(body)
    posed = (question.pose(param) for question, param in with_params(fields.questions, "questions"))
    return _Parsed(DecisionRequest(fields.to_state(), tuple(posed)), list(fields.questions))


async def _respond(context: RequestContext, parsed: _Parsed) -> DecisionReply:
    output = await context.handle.decide(parsed.request)
    pairs = zip(parsed.questions, output.answers, strict=True)
    return DecisionReply(
        model=context.model,
        answers=[question.answer(distribution) for question, distribution in pairs],
        usage=describe_usage(context.handle.trace),
    )


ROUTE = Route(
    Endpoint("Answer questions with probabilities", request=DecisionsRequest, reply=DecisionReply),
    _read,
    _respond,
)
