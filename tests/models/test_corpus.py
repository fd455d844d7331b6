"""The default texts, how a model reads them, and the samples that come with a score."""

import copy
import unicodedata
from collections import Counter

import pytest
from transformers import AutoTokenizer

from workbench import InputError, models
from workbench.models.windows import text_tokens

PURPOSES = ("calibration", "evaluation")
NAMES = ["prose", "code", "chat", "languages"]
# As Gemma's and Mistral's do, it refuses all but a user and an assistant who take turns.
STRICT = (
    "{{ strftime_now('%Y') }}{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('order') }}"
    "{% endif %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
QUICK = {"window": 64, "windows": 2, "sample_tokens": 4}


@pytest.fixture(scope="module")
def chatty(model):
    other = copy.copy(model)
    other.tokenizer = copy.deepcopy(model.tokenizer)
    other.tokenizer.chat_template = STRICT
    return other


def test_calibration_and_evaluation_share_no_run_of_twelve_words():
    def runs(purpose):
        words = " ".join(text.content for text in models.default_texts(purpose)).split()
        words = [word for word in words if word.isalpha()]  # all tools' schemas start alike
        return {tuple(words[n : n + 12]) for n in range(len(words) - 11)}

    assert not runs("calibration") & runs("evaluation")


@pytest.mark.parametrize("purpose", PURPOSES)
def test_there_are_four_texts_in_twelve_languages_and_the_main_scripts(purpose):
    texts = models.default_texts(purpose)
    assert [text.name for text in texts] == NAMES
    assert all("model-written" in text.origin for text in texts)
    assert all(unicodedata.is_normalized("NFC", text.content) for text in texts)
    assert len({passage.kind for passage in texts[3].passages}) >= 12
    scripts = Counter(unicodedata.name(c).split()[0] for c in texts[3].content if c.isalpha())
    main = ("LATIN", "CYRILLIC", "ARABIC", "DEVANAGARI", "CJK", "HIRAGANA", "HANGUL", "THAI")
    assert min(scripts[name] for name in main) > 150


@pytest.mark.hub
def test_the_texts_are_long_enough_for_a_tokenizer_that_knows_every_language():
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    for purpose, least in {"calibration": 16_384, "evaluation": 4096}.items():
        for text in models.default_texts(purpose):
            assert len(tokenizer(text.content, verbose=False).input_ids) >= least


@pytest.mark.parametrize("purpose", PURPOSES)
def test_chats_go_through_a_strict_template_on_a_fixed_day(purpose, chatty):
    chat = models.default_texts(purpose)[2]
    wanted = "".join(
        "2025" + "".join(f"<{m['role']}>{m['content']}</>" for m in passage.messages)
        for passage in chat.passages
    )
    assert chatty.tokenizer.decode(text_tokens(chatty, chat)) == wanted
    assert "<tool_call>" in wanted and "<think>" in wanted


def test_a_model_with_no_template_reads_the_default_chats_as_words_and_says_so(model, chatty):
    chat = models.default_texts()[2]
    question, answer, *_ = chat.passages[0].turns
    read = model.tokenizer.decode(text_tokens(model, chat))
    assert read.startswith(f"User: {question}\n\nAssistant: {answer}\n\n")
    plain, templated = (models.evaluate(each, **QUICK) for each in (model, chatty))
    assert plain.scores.text.tolist() == NAMES
    assert ["no chat template" in str(p) for p in plain.protocols] == [False, False, True, False]
    assert "no chat template" not in repr(templated)


def test_answers_only_scores_the_default_chats(model, chatty):
    assert models.evaluate(chatty, answers_only=True, **QUICK).scores.text.tolist() == ["chat"]
    with pytest.raises(InputError, match="has no chat template"):
        models.evaluate(model, answers_only=True, **QUICK)


def test_each_default_text_gives_its_own_prompt_and_a_chat_is_answered(chatty):
    samples = models.evaluate(chatty, **QUICK).samples
    for prompt, text in zip(samples.prompt, models.default_texts(), strict=True):
        assert len(prompt) > 15 and text.content.startswith(prompt)
    asked = f"2025<user>{samples.prompt[2]}</><assistant>"
    assert samples.model[2] == chatty.generate(asked, 4)


@pytest.mark.parametrize(
    ("words", "prompt"),
    [
        (
            "\n  Tulivuori purkautui yöllä, ja kylän asukkaat siirrettiin varhain turvaan. ",
            "Tulivuori purkautui yöllä, ja kylän asukkaat siirrettiin",
        ),
        (
            "春の海は一日中のたりのたりと波打っていた。" * 4,
            "春の海は一日中のたりのたりと波打っていた",
        ),
    ],
)
def test_a_sample_is_in_the_language_of_the_text(words, prompt, model):
    samples = models.evaluate(model, text=models.Text("mine", words * 9), **QUICK).samples
    assert samples.prompt.tolist() == [prompt]


def test_a_prompt_is_cut_to_fit_a_short_context(gpt2_folder):
    text = models.Text("mine", "春の海は一日中のたりのたりと波打っていた。" * 9)
    (prompt,) = models.evaluate(gpt2_folder, text=text, windows=1).samples.prompt
    assert text.content.startswith(prompt) and len(prompt.encode()) == 39  # of 64 - 24 tokens
