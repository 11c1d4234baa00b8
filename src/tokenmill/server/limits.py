"""What one HTTP request may ask for. Each is far above real use; the queue's limits are flags."""

MAX_BODY_BYTES = 16 * 2**20  # a million tokens are about 4 MB as text, and 7 MB as ids
MAX_BODY_BYTES_WITH_IMAGES = 128 * 2**20  # two dozen photos in base64; the rest is held to MAX_BODY_BYTES
MAX_HEADER_BYTES = 256 * 2**10
MAX_NESTING = 64
MAX_PROMPTS = 2048
MAX_CHOICES = 1024  # n
MAX_PROMPT_SCORES = 2**23  # of several sequences together; each takes over 100 bytes until the reply is sent
MAX_POOLED_NUMBERS = 2**25  # in a request's results; each takes about 20 bytes as JSON
MAX_REPEATED_QUERY_CHARACTERS = 2**24  # of a query, times the number of documents that it is read with
MAX_STOP_STRINGS = 256  # each is sought in every new piece of text, on the event loop
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORD_CHARACTERS = 2**17  # over all choices, each of which seeks every word at every step
MAX_TOOLS = 512
MAX_TOOL_NAME_CHARACTERS = 128
MAX_REQUEST_ID_CHARACTERS = 256
MAX_ADAPTER_NAME_CHARACTERS = 256
MAX_STORED_RESPONSES = 10_000
MAX_STORED_BYTES = 256 * 2**20
MAX_CONVERSATION_BYTES = 32 * 2**20  # stored items too; far below the store's, so that a new response always fits
MAX_CONVERSATION_BYTES_WITH_IMAGES = MAX_BODY_BYTES_WITH_IMAGES
