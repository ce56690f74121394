// Converts the one chat that the page kept before it had a list of them.

import { unusedName } from "./files.js";
import { newId } from "./ids.js";

const PASTED_NAME = "image.png"; // what browsers call every pasted picture

export function convertReleasedTurns(turns) {
  const takenNames = [];
  function convertFile(file) {
    const name = unusedName(file.name, takenNames);
    takenNames.push(name);
    return {
      ...file,
      id: newId(),
      name,
      isOnDisk: name === file.name && name !== PASTED_NAME,
      cost: file.cost?.replace(" parts,", " frames,"),
    };
  }
  return turns.map((turn) => ({
    ...turn,
    files: turn.files.map(convertFile),
    status: turn.cost ? "done" : "stopped",
  }));
}
