"""Questions that are answered with a probability for each option, in types of no wire format."""

from dataclasses import dataclass

from foveal.errors import RequestError
from foveal.protocol.chat import Chat, Message, Part

MAX_QUESTIONS = 400
MAX_OPTIONS = 255


@dataclass(frozen=True)
class PosedQuestion:
    """A question as the model is asked it."""

    parts: tuple[Part, ...]
    spellings: tuple[tuple[str, ...], ...]  # for each option, how an answer that picks it may begin
    param: str


@dataclass(frozen=True)
class DecisionRequest:
    """Several questions about one state. None of them sees another."""

    state: Chat
    questions: tuple[PosedQuestion, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.questions) <= MAX_QUESTIONS:
            raise RequestError(
                f"must have 1 to {MAX_QUESTIONS} questions.",
                param="questions",
                code="invalid_value",
            )

    @property
    def inputs(self) -> tuple[Chat, ...]:
        """The state, and each question as a chat of its own."""
        messages = (Message("user", one.parts, one.param) for one in self.questions)
        questions = [Chat((message,), param=message.param) for message in messages]
        return (self.state, *questions)


@dataclass(frozen=True)
class Distribution:
    """The answer to one question."""

    probabilities: tuple[float, ...]  # of its options, which add up to 1
    confidence: float  # the likeliest option's probability among all that the model might have said

    @property
    def best(self) -> int:
        return self.probabilities.index(max(self.probabilities))

    @property
    def expected_index(self) -> float:
        return sum(index * probability for index, probability in enumerate(self.probabilities))


@dataclass(frozen=True)
class DecisionOutput:
    """The answers to a DecisionRequest, in its order."""

    answers: tuple[Distribution, ...]
