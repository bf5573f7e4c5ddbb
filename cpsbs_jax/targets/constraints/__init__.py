"""From a regex, choices or a schema to an automaton over bytes, and on to one over tokens."""
