// Scores results.json by the suite's own rules. It runs in the suite's directory.
import { readFileSync } from 'node:fs'
import { determineTestResult } from './lib/display.mjs'
import suites from './tests/index.mjs'

const results = JSON.parse(readFileSync('results.json'))
const passes = test => results[test.id] === true &&
  determineTestResult(suites, test.id, results) === determineTestResult(suites, test.id, results, false)
const required = suites.flatMap(suite => suite.tests)
  .filter(test => (test.kind ?? 'required') === 'required' && test.id in results)
const failed = required.filter(test => !passes(test))

for (const test of failed) {
  console.log(`${test.id}: ${results[test.id][1] ?? `needs ${test.depends_on}`}`)
}
const passed = required.length - failed.length
console.log(`\n${passed} of ${required.length} required tests pass`)
process.exitCode = passed >= 135 ? 0 : 1
