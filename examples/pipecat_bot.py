"""A harness in a Pipecat pipeline, with your own transport and speech services. An LLMRunFrame greets."""

from pipecat.pipeline.pipeline import Pipeline
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair

from pyharness import Agent, Harness
from pyharness.integrations.pipecat import HarnessProcessor


def pipeline(harness: Harness, agent: Agent, transport, stt, tts, call_id: str) -> Pipeline:
    context = LLMContext([{"role": "developer", "content": "Greet the caller."}])
    user, assistant = LLMContextAggregatorPair(context)
    brain = HarnessProcessor(harness, agent, assistant=assistant, session=call_id)
    return Pipeline([transport.input(), stt, user, brain, tts, transport.output(), assistant])
