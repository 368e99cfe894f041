"""The plot of tokens a step against requests served."""

from matplotlib.figure import Figure

COLORS = {"extraction": "#2563eb", "sql": "#d97706", "support": "#059669"}


def draw(figures, path):
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    panel = figure.subplots()
    for job, own in figures.items():
        served, tokens, color = list(own["steps_after"]), own["tokens"], COLORS[job]
        panel.plot(served, [tokens / steps for steps in own["steps_after"].values()], ".-", color=color, label=job)
        panel.axhline(tokens / own["own_text_steps"], color=color, linestyle=":")
    panel.plot([], [], ":", color="gray", label="the request's own text only")
    panel.set(xlabel="Requests served before", ylabel="Tokens a step", ylim=(0.9, None))
    panel.set_title("SmolLM2-360M's adapters, on questions that they have not seen", fontsize=11)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(figures) + 1, frameon=False)
    figure.savefig(path, dpi=120)
