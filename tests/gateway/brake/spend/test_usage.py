"""`wake usage` on a log with events of every age and source."""

from datetime import UTC, datetime

from tests.support.history import History


def counted(model, read, written):
    return {"gen_ai.request.model": model, "gen_ai.usage.input_tokens": read, "gen_ai.usage.output_tokens": written}


def test_it_adds_up_the_gateways_calls_whichever_release_logged_them(tmp_path):
    history = History(tmp_path)
    history.config.write_text("[prices.mine]\ninput = 1\noutput = 2\ncache_write = 4")
    # 0.1.0 named no provider, and gave no tokens for a stream that had none.
    history.event("model_call", "old", None, counted("gpt-4o", 1000, 100))
    history.event("model_call", "old", None, {"gen_ai.request.model": "gpt-4o"})
    history.event("model_call", "old", None, {"gen_ai.request.model": "gpt-4o", "wake.call.ok": False})
    cached = {"gen_ai.usage.cache_creation.input_tokens": 500_000, "wake.usage.estimated": True}
    history.event("model_call", "new", None, counted("mine", 1_000_000, 1_000_000) | cached)
    answered = {"gen_ai.provider.name": "azure.ai.openai", "gen_ai.response.model": "gpt-4o-2024-08-06"}
    history.event("model_call", "new", None, counted("our-deployment", 1000, 0) | answered)
    history.event("model_call", "new", None, counted("gpt-4o", 7, 7), by="sdk")
    history.forge(history.event("model_call", "new", None, counted("gpt-4o", 7, 7)))

    rows = history.json("usage")

    fields = ("agent", "calls", "input_tokens", "output_tokens", "usd", "estimated_calls", "uncounted_calls")
    assert [[row[field] for field in fields] for row in rows] == [
        ["new", 2, 1_001_000, 1_000_000, 4.5025, 1, 0],
        ["old", 3, 1000, 100, 0.0035, 0, 1],
    ]
    assert [row["model"] for row in history.json("usage", "--by", "model")] == ["mine", "gpt-4o", "our-deployment"]
    first_day = datetime.fromtimestamp(history.epoch_ns / 1e9 + 1, UTC).date().isoformat()
    assert history.json("usage", "--by", "day")[0]["day"] == first_day
    assert history.json("usage", "--since", "1h") == []


def test_a_fallbacks_tokens_and_cost_are_listed_under_its_own_model(tmp_path):
    history = History(tmp_path)
    history.config.write_text("[prices.cheap]\ninput = 1\noutput = 1\n[prices.dear]\ninput = 10\noutput = 10")
    parts = {"wake.usage.by_model": ["1000000 0 0 0 cheap", "1000000 500000 0 0 dear"]}
    history.event("model_call", "support", None, counted("cheap", 2_000_000, 500_000) | parts)

    by_model, [whole] = history.json("usage", "--by", "model"), history.json("usage")

    fields = ("model", "calls", "input_tokens", "output_tokens", "usd")
    assert [[row[field] for field in fields] for row in by_model] == [
        ["dear", 1, 1_000_000, 500_000, 15],
        ["cheap", 1, 1_000_000, 0, 1],
    ]
    assert (whole["calls"], whole["input_tokens"], whole["usd"]) == (1, 2_000_000, 16)
