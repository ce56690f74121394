// Says what a turn and its files cost, in tokens and seconds.

const UNITS = { video_url: "frames", file: "pages" };

export function describeTurn(turn) {
  if (turn.cost) return turn.cost; // an earlier release saved the sentence, and not the numbers
  if (turn.error) return turn.error;
  if (turn.status === "running") {
    const activity = turn.firstTokenSeconds === undefined ? "Looking" : "Writing";
    return `${activity}, ${turn.seconds.toFixed(0)} s`;
  }
  const facts = [];
  if (turn.status === "stopped") facts.push("Stopped");
  facts.push(...describeUsage(turn));
  if (turn.isCut) facts.push("cut off at the length limit");
  return facts.join(" · ");
}

function describeUsage({ usage, seconds, firstTokenSeconds, numPromptTokens }) {
  if (!usage) {
    const facts = [];
    if (numPromptTokens) facts.push(`${numPromptTokens} prompt tokens`);
    if (seconds) facts.push(`nothing written in ${seconds.toFixed(2)} s`);
    return facts;
  }
  return [
    `${usage.prompt_tokens} prompt tokens, ${usage.prompt_tokens_details.cached_tokens} cached`,
    `first token in ${firstTokenSeconds.toFixed(2)} s`,
    `${usage.completion_tokens} written in ${(seconds - firstTokenSeconds).toFixed(2)} s`,
  ];
}

// `images` are the file's pictures, pages or frames, as /tokenize lists them.
export function describeFile(file, images) {
  const tokens = `${countAll(images)} tokens`;
  return images.length > 1 ? `${images.length} ${UNITS[file.kind]}, ${tokens}` : tokens;
}

// Gives each of a turn's files its cost. The wait for the first token is divided among them by
// their tokens that were not cached. `chatImages` are those of the whole prompt.
export function priceFiles({ files, usage, firstTokenSeconds }, chatImages) {
  const numImages = sum(files.map((file) => file.numImages));
  const turnImages = chatImages.slice(chatImages.length - numImages);
  const numUncached = countAll(turnImages) - countCached(turnImages, usage);
  for (const file of files) {
    const images = turnImages.splice(0, file.numImages);
    file.cost = describeFile(file, images);
    if (!usage) continue;
    const numCached = countCached(images, usage);
    const share = (countAll(images) - numCached) / (numUncached || 1);
    file.cost += `, ${numCached} cached, ${(share * firstTokenSeconds).toFixed(2)} s`;
  }
}

function countAll(images) {
  return sum(images.map((image) => image.tokens));
}

// The cache holds a prefix of the prompt, which may end inside an image.
function countCached(images, usage) {
  const prefixLength = usage?.prompt_tokens_details.cached_tokens ?? 0;
  const overlapOf = (image) => Math.min(Math.max(prefixLength - image.start, 0), image.tokens);
  return sum(images.map(overlapOf));
}

function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}
