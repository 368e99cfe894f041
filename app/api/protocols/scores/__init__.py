"""The routes of classifiers, reward models and rerankers, in the shapes of vLLM, Cohere and LoRAX."""
