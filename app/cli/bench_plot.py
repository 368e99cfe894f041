"""The plot of `loramux bench`: a group of bars for each number of clients, and a bar for each mix."""

from pathlib import Path

from matplotlib.figure import Figure

from loramux.app.cli.loadgen.measure import MIXES, Result

TITLES = "Output tokens a second", "First token, ms (p50; line to p99)", "Between tokens, ms (p50; line to p99)"
WITHOUT_OUTPUT = "Input tokens a second", "Reply, ms (p50; line to p99)"


def draw(results: list[Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    titles = TITLES if results[0].output_tokens else WITHOUT_OUTPUT
    throughput, *latencies = panels = figure.subplots(1, len(titles))
    groups = sorted({result.clients for result in results})
    mixes = [mix for mix in MIXES if any(result.mix == mix for result in results)]
    width, bars = 0.8 / len(mixes), {}
    for result in results:
        x = groups.index(result.clients) + (mixes.index(result.mix) - (len(mixes) - 1) / 2) * width
        color = f"C{MIXES.index(result.mix)}"
        rate = result.output_tokens_per_second or result.input_tokens_per_second
        bars[result.mix] = throughput.bar(x, rate, width, color=color)
        throughput.bar_label(bars[result.mix], fmt="{:,.0f}", fontsize=8)
        for panel, times in zip(latencies, (result.first_token_ms, result.between_tokens_ms), strict=False):
            if times:
                panel.bar(x, times.p50, width, color=color, yerr=[[0], [times.p99 - times.p50]])
    for panel, name in zip(panels, titles, strict=True):
        panel.set_title(name, fontsize=10)
        panel.set_xticks(range(len(groups)), [str(clients) for clients in groups])
        panel.set_xlabel("Clients")
        panel.spines[["top", "right"]].set_visible(False)
    figure.legend(bars.values(), bars, loc="outside right center", frameon=False)
    figure.savefig(path, dpi=150)
