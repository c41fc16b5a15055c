/** Short names for the bodies of the API. openapi.ts is generated from the OpenAPI document. */

import type { components } from "./openapi.js";

/** Every body, by its name in the OpenAPI document. */
export type Schemas = components["schemas"];

export type RetrieveRequest = Schemas["Request"];
export type Answer = Schemas["Answer"];
export type PageRequest = Schemas["PageRequest"];
export type PageAnswer = Schemas["PageAnswer"];
export type Item = Schemas["Item"];
export type UserEvent = Schemas["Event"];
export type ItemChange = Schemas["ItemChange"];
export type UserChange = Schemas["UserChange"];
export type Id = UserEvent["user"];
