from builders import edit_config

from workbench.weights import wbk

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"


def test_a_chat_model_is_calibrated_on_chat_in_its_own_template_too(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    edit_config(folder, max_position_embeddings=512)
    settings = wbk.Settings(calibration_tokens=2400)
    texts = wbk.Encoder(folder, settings=settings).job.calibration.texts
    assert [text.name for text in texts] == ["prose", "code", "sampled", "chat"]
    assert texts[-1].content.count("<assistant>") == texts[-1].content.count("<user>") == 5
