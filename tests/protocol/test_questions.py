from foveal.protocol.questions import Option, pose_choice


def pose(*values):
    question = pose_choice(["So?"], [Option(value) for value in values], "", "")
    return question.parts[0], [spellings[0] for spellings in question.spellings]


def test_a_few_options_go_by_letter_and_more_by_their_words():
    assert pose(*"wxyz")[1] == list("ABCD")
    assert pose(*"vwxyz") == (
        "Possible answers: v, w, x, y, z.\nSo?\nAnswer briefly.",
        list("vwxyz"),
    )
    assert "\n- a, b\n" in pose("a, b", *"wxyz")[0]


def test_an_options_words_may_be_written_in_another_case_or_after_an_article():
    question = pose_choice(["So?"], [Option(value) for value in ("BIG CAT", *"wxyz")], "", "")
    assert {" Big cat", "big cat", " A big cat"} < set(question.spellings[0])


def test_options_that_would_be_written_alike_go_by_letter():
    assert pose(True, "True", *"xyz")[1] == list("ABCDE")
    assert pose("a", "A", *map(str, range(30)))[1][:2] == ["AA", "AB"]
