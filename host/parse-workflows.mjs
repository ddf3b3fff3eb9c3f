// Usage: node parse-workflows.mjs FILE...
// Reads workflows with GitHub's own parser, which knows limits and contexts that actionlint does not.
import fs from "node:fs";
import process from "node:process";
import { NoOperationTraceWriter, convertWorkflowTemplate, parseWorkflow } from "@actions/workflow-parser";

for (const name of process.argv.slice(2)) {
  const { context, value } = parseWorkflow({ name, content: fs.readFileSync(name, "utf8") }, new NoOperationTraceWriter());
  if (value) {
    await convertWorkflowTemplate(context, value);
  }
  for (const error of context.errors.getErrors()) {
    process.stderr.write(`${error.message}\n`);
    process.exitCode = 1;
  }
}
