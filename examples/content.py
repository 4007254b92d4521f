"""A content pipeline: research, then analysis beside translation, writing, and review if confidence is low.

`python -m examples.content` runs it on a scripted model. Add a base URL and a model's name for a real one.
"""

import asyncio
import sys
from typing import Any

from pydantic import BaseModel, Field

from pyharness import Agent, Default, Endpoint, Harness, Pipeline, Restart
from pyharness.testing import ScriptedEndpoint


class Analysis(BaseModel, frozen=True):
    thesis: str
    confidence: float = Field(ge=0, le=1)


def brief(research: str, analysis: Analysis, translation: str) -> str:
    return f"Thesis: {analysis.thesis}\nNotes: {research}\nThe notes in French: {translation}"


def content(model: Endpoint) -> Pipeline:
    researcher = Agent("researcher", model, instructions="Research the topic: list the main facts.")
    analyst = Agent("analyst", model, instructions="Analyse the notes. How sure are you?", output=Analysis)
    translator = Agent("translator", model, instructions="Translate the notes into French.")
    writer = Agent("writer", model, instructions="Write a short article, with a summary in French.")
    reviewer = Agent("reviewer", model, instructions="Review the article, and give it back corrected.")

    pipeline = Pipeline("content", version="v1", effect="read")
    pipeline.add("research", researcher)
    pipeline.add("analysis", analyst, after=["research"])
    pipeline.add("translation", translator, after=["research"], on_error=Restart(then=Default("(none)")))
    pipeline.add("draft", writer, inputs={"input": brief})
    pipeline.add("review", reviewer, after=["draft"], when=lambda analysis: analysis.confidence < 0.8)
    pipeline.add("article", lambda draft, review: review or draft, after=["draft", "review"])
    return pipeline


def scripted(request: dict[str, Any]) -> str:
    """Two stages ask at once, so the reply goes by who asks and not by turn."""
    return {
        "Research": "The moon pulls the sea. Most coasts have two tides a day.",
        "Analyse": '{"thesis": "The moon makes the tides.", "confidence": 0.6}',
        "Translate": "La lune attire la mer.",
        "Write": "The moon alone makes the tides. En bref : la lune attire la mer.",
        "Review": "The moon and the sun make the tides. En bref : la lune attire la mer.",
    }[request["messages"][0]["content"].split()[0]]


async def main(model: Endpoint) -> None:
    pipeline = content(model)
    async with Harness(":memory:") as harness:
        result = await harness.run(pipeline, "tides")
    print(repr(result.output["article"]))  # so that a model's words cannot drive the terminal
    report = pipeline.report(result)
    for stage in report.stages.values():
        print(f"{stage.name:12} {stage.status:10} {stage.seconds * 1e3:8.1f} ms")
    print("critical path:", " -> ".join(report.critical_path))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        asyncio.run(main(Endpoint(sys.argv[1], model=sys.argv[2])))
    elif len(sys.argv) == 1:
        with ScriptedEndpoint(scripted) as server:
            asyncio.run(main(server.endpoint))
    else:
        sys.exit("usage: python -m examples.content [BASE_URL MODEL]")
