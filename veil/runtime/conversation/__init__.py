"""What a model is given: the prompt, the messages and their summary, in a turn or aside from one."""
