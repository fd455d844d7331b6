"""Reproduce GPT-2's published WikiText-2 perplexity, with windows of 1024 tokens."""

import argparse
from pathlib import Path

from record import save

from workbench import models
from workbench.core.files import read_text

PUBLISHED = {1024: 29.94, 512: 25.19}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wikitext", type=Path, help="the folder holding wiki.test.raw")
parser.add_argument("--stride", type=int, choices=PUBLISHED, default=1024)
arguments = parser.parse_args()

# The published protocol reads the file as data set rows and joins them with blank lines.
lines = read_text(arguments.wikitext / "wiki.test.raw").splitlines(keepends=True)
content = "\n\n".join(line if line.strip() else "" for line in lines)
text = models.Text("WikiText-2 test", content, "rows joined by blank lines")
result = models.evaluate(
    "openai-community/gpt2",
    text=text,
    window=1024,
    windows=None,
    stride=arguments.stride,
    prompts=(),
)
table = result.scores.assign(
    published=PUBLISHED[arguments.stride], protocol=str(result.protocols[0])
)
save(table, f"gpt2-perplexity-stride-{arguments.stride}")
