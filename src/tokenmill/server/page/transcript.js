// The conversation on the screen. Text enters it only as text nodes.

const FOLLOWING_PIXELS = 48; // a reader who has scrolled further from the end is left there
const scroller = document.getElementById("scroller");
const transcript = document.getElementById("transcript");

/** A question and its answer, which grows as chunks arrive. */
export class Turn {
  #element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  #answer = document.createTextNode("");
  #sentTime = performance.now();
  #first = null; // the time and the count of tokens at the first batch that had any
  #last = null;
  #finishReason = null;

  /** `pictures` are img elements. */
  constructor(question, pictures) {
    this.question = question;
    this.pictures = pictures;
    this.#element.querySelector(".pictures").append(...pictures);
    this.#element.querySelector(".question").textContent = question;
    this.#element.querySelector(".answer").append(this.#answer);
    transcript.append(this.#element);
    scroller.scrollTop = scroller.scrollHeight;
  }

  get answer() {
    return this.#answer.data;
  }

  add(chunks) {
    const choices = chunks.flatMap((chunk) => chunk.choices);
    const numTokens = chunks.at(-1)?.usage?.completion_tokens ?? 0;
    if (numTokens > (this.#last?.numTokens ?? 0)) this.#last = { numTokens, time: performance.now() };
    this.#first ??= this.#last;
    this.#finishReason ??= choices.at(-1)?.finish_reason;
    keepingTheEndInView(() => {
      this.#answer.appendData(choices.map((choice) => choice.delta.content ?? "").join(""));
      this.#showFigures();
    });
  }

  /** `remark` says why the answer is incomplete. */
  end(remark) {
    keepingTheEndInView(() => {
      this.#element.querySelector(".answer").removeAttribute("aria-busy");
      this.#showFigures(remark ?? (this.#finishReason === "length" ? "reached the token limit" : null));
    });
  }

  remove() {
    this.#element.remove();
  }

  #showFigures(remark) {
    const [first, last] = [this.#first, this.#last];
    if (last === null) return;
    // The rate leaves out the wait for the first token, unless everything came at once.
    const since = last.time > first.time ? first : { numTokens: 0, time: this.#sentTime };
    const rate = (1000 * (last.numTokens - since.numTokens)) / (last.time - since.time);
    const figures = [
      `${last.numTokens} ${last.numTokens === 1 ? "token" : "tokens"}`,
      `${rate.toFixed(1)} tokens/s`,
      `first in ${Math.round(first.time - this.#sentTime)} ms`,
      remark,
    ];
    this.#element.querySelector(".figures").textContent = figures.filter(Boolean).join(" · ");
  }
}

export function keepingTheEndInView(change) {
  const isFollowing = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < FOLLOWING_PIXELS;
  change();
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
}
