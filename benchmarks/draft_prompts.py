"""Model-written prompts for `benchmarks.train_draft`. The held-out ones have other topics, and no templates."""

import itertools
import random

_TOPICS = """
photosynthesis, the water cycle, gravity, electricity, volcanoes, earthquakes, the solar system, black holes, evolution,
vaccines, the immune system, climate change, recycling, solar power, the Roman Empire, ancient Egypt, the Renaissance,
the French Revolution, the Cold War, democracy, human rights, inflation, the stock market, taxes, international trade,
advertising, leadership, teamwork, time management, public speaking, remote work, machine learning, the internet,
cloud computing, databases, social media, video games, online privacy, poetry, jazz, classical music, painting,
photography, theatre, architecture, football, swimming, yoga, meditation, healthy eating, baking bread, Italian food,
gardening, camping, air travel, public transport, electric cars, dogs, whales, rainforests, deserts, rivers, geometry,
statistics, philosophy, psychology, friendship, parenting, higher education, journalism, farming, fashion, Japan,
Brazil, India, Canada, New York, museums, robots, volunteering
"""
_TEMPLATES = (
    "Tell me about {}.",
    "Explain {} to a child.",
    "Why should people care about {}?",
    "Give me some advice on getting to know {}.",
    "Write a short story that involves {}.",
    "What are the main problems with {}?",
    "List five facts about {}.",
    "Write an email to a colleague about {}.",
    "How has our view of {} changed over time?",
    "What are the benefits of {}?",
    "I have to give a talk on {}. Where do I start?",
    "Write a paragraph on {} and everyday life.",
)

HELD_OUT = """
How do bees make honey?
Why is the sky blue?
What causes the tides?
How does a refrigerator keep food cold?
Who were the Vikings?
What happened to the Titanic?
How do I fix a flat bicycle tyre?
How can I fall asleep faster?
What should I look for when renting a flat?
How do I remove a stain from a carpet?
Describe a lighthouse in a storm.
What is the difference between a frog and a toad?
How is paper made?
Why do cats purr?
How does a jury reach a verdict?
What does a dentist do?
Suggest a birthday present for my grandmother.
How do I get better at chess?
Where does coffee come from?
How do glaciers form?
What makes a good password?
Can you help me plan a wedding?
How does a compass work?
Who was Napoleon's wife?
Why do we have leap years?
What is a mortgage?
How do I knit a scarf?
Describe the life of a penguin.
How does soap clean things?
What is the best way to memorise Spanish words?
Why do leaves fall in autumn?
How do submarines dive?
What is origami?
My neighbour is too noisy. What can I do?
How are diamonds formed?
What does a firefighter do all day?
Compare tea and hot chocolate.
How do I sharpen a kitchen knife?
Why did the dinosaurs die out?
What is the Great Wall of China for?
How does a telescope work?
Apologise to a customer whose parcel was lost.
What causes a headache?
How do spiders spin webs?
Is it worth buying a second-hand sofa?
How do I tie a necktie?
What was the printing press?
Why does iron rust?
Describe a busy fish market.
How do I keep my house warm in winter?
Who is Sherlock Holmes?
How does a piano make sound?
What is a passport for?
Why do people get hiccups?
How do bridges carry heavy loads?
What should go in a first aid kit?
How do owls hunt at night?
What is a lunar eclipse?
How can I stop biting my nails?
Describe a medieval castle.
How is cheese made?
What does a librarian do?
Why do we dream?
How do I change a light bulb safely?
What is a tornado?
How do ants find food?
Should I learn to juggle?
How does a mechanical clock keep time?
What is Morse code?
How do I move house without stress?
How is glass made?
What are the rules of tennis?
Who were the Aztecs?
Why do onions make us cry?
How do I write a will?
What lives in a coral reef?
How does a lift work?
What is a patent?
Describe a snowy village at dawn.
How do I look after a goldfish?
""".strip().splitlines()


def training_prompts() -> list[str]:
    """Every topic in every template, shuffled."""
    topics = [topic.strip() for topic in _TOPICS.split(",")]
    prompts = [template.format(topic) for template, topic in itertools.product(_TEMPLATES, topics)]
    random.Random(0).shuffle(prompts)
    return prompts
