import { cell } from "./cell.ts";
import { course } from "./course.ts";
import { file } from "./file.ts";
import { prepare } from "./prepare.ts";
import { updates } from "./updates.ts";

export default [cell, course, file, prepare, updates];
