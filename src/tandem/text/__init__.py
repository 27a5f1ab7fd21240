"""Between text and token ids: tokenizer, chat templates, stops, grammars, tools and reasoning."""
