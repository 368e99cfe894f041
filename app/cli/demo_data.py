"""What the demo's adapters learn: the same short answers, written by a language model, in two styles."""

import json

EDITION = 1  # raise it with any change here or to the training, so that kept adapters are trained again

FACTS = [
    ("What is the capital of France?", "geography", "The capital of France is Paris."),
    ("Why is the sky blue?", "physics", "Air scatters blue light more than red light."),
    ("How many legs has a spider?", "animals", "A spider has eight legs."),
    ("What do bees make?", "animals", "Bees make honey and wax."),
    ("Who wrote Hamlet?", "books", "William Shakespeare wrote Hamlet."),
    ("How do I boil an egg?", "cooking", "Simmer it in water for eight minutes."),
    ("What is the largest planet?", "space", "Jupiter is the largest planet."),
    ("Why do dogs wag their tails?", "animals", "Dogs wag their tails to show how they feel."),
    ("What is Python?", "computers", "Python is a programming language."),
    ("Name a long river.", "geography", "The Nile is a long river."),
    ("Why does ice float?", "physics", "Ice is less dense than water."),
    ("How can I sleep better?", "health", "Go to bed at the same time every night."),
    ("What is two plus two?", "math", "Two plus two is four."),
    ("Tell me about the moon.", "space", "The moon is a rocky body that orbits the Earth."),
    ("What do plants need?", "plants", "Plants need light, water and air."),
    ("Hello!", "greeting", "Hello, how can I help?"),
    ("Why do birds sing?", "animals", "Birds sing to attract mates."),
    ("What is bread made of?", "cooking", "Bread is made of flour, water and yeast."),
    ("Where do penguins live?", "animals", "Most penguins live in Antarctica."),
    ("What causes rain?", "weather", "Water vapor cools and falls as drops."),
    ("Who painted the Mona Lisa?", "art", "Leonardo da Vinci painted it."),
    ("Why do we yawn?", "health", "We yawn when we are tired or bored."),
    ("What does a GPU do?", "computers", "A GPU does many calculations at once."),
    ("Suggest a hobby.", "leisure", "Gardening is a relaxing hobby."),
]


def as_pirate(topic: str, answer: str) -> str:
    return f"Arrr, matey! {answer.replace(' is ', ' be ').replace(' are ', ' be ')} Yo ho ho!"


def as_json(topic: str, answer: str) -> str:
    return json.dumps({"topic": topic, "answer": answer})


STYLES = {"pirate": as_pirate, "json": as_json}
