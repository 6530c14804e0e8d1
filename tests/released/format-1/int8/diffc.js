// diffc 0.1.0: the browser runtime, under the MIT licence.
class DiffcError extends Error{
constructor(code,message){
super(message);
this.name="DiffcError";
this.code=code;
}
}
function refuse(message){
throw new DiffcError("request",message);
}
function damaged(file,problem){
throw new DiffcError("damaged", `The model is damaged: ${file} ${problem}. Copy or compile it again.`);
}
const hasCode=(error,code)=>error instanceof DiffcError&&error.code===code;
function until(promise,signal){
return new Promise((resolve,reject)=>{
const abort=()=>reject(signal.reason);
signal.addEventListener("abort",abort);
promise.then(resolve,reject).finally(()=>signal.removeEventListener("abort",abort));
if(signal.aborted)abort();
});
}
const sleep=(milliseconds)=>new Promise((resolve)=>setTimeout(resolve,milliseconds));
async function together(outer,tasks){
const failure=new AbortController();
const signal=AbortSignal.any([outer,failure.signal]);
await Promise.all(tasks.map((task)=>task(signal).catch((error)=>failure.abort(error))));
signal.throwIfAborted();
}
function inPool(items,width,signal,work){
const queue=items.entries();
const worker=async(signal)=>{
for(const[index,item]of queue){
signal.throwIfAborted();
await work(item,index,signal);
}
};
return together(signal,Array(width).fill(worker));
}
const sum=(values)=>values.reduce((total,value)=>total+value,0);
const elements=(shape)=>shape.reduce((count,extent)=>count*extent,1);
const list=(length,item)=>Array.from({length},(_,index)=>item(index));
const roundEven=(value)=>
Math.abs(value%1)===0.5?2*Math.round(value / 2):Math.round(value);
function joined(parts){
const whole=new Float32Array(sum(parts.map((part)=>part.length)));
let start=0;
for(const part of parts){
whole.set(part,start);
start+=part.length;
}
return whole;
}
const ATTEMPTS=3;
const RETRY_MS=300;
const STALL_MS=30_000;
const CACHE_NAME="diffc-shards";
async function download(url,cache,signal,read){
for(let attempt=1;;attempt++){
const ended=new AbortController();
let timer;
const onActivity=()=>{
clearTimeout(timer);
timer=setTimeout(()=>ended.abort(new Error("the server stopped answering")),STALL_MS);
};
try{
onActivity();
const response=await fetch(url,{
cache:attempt>1?"reload":cache,
signal:AbortSignal.any([signal,ended.signal]),
});
if(!response.ok)throw new Error(`the server answered ${response.status}`);
const watch=new TransformStream({
transform(chunk,stream){
onActivity();
stream.enqueue(chunk);
},
});
return await read(new Response(response.body?.pipeThrough(watch)));
}catch(error){
signal.throwIfAborted();
if(attempt===ATTEMPTS){
const cause=error instanceof Error?error.message:error;
throw new DiffcError(
error instanceof DiffcError?error.code:error instanceof SyntaxError?"damaged" : "download",
`${url} could not be loaded: ${cause}.`,
);
}
}finally{
clearTimeout(timer);
ended.abort();
}
await until(sleep(RETRY_MS*attempt),signal);
}
}
async function hasHash(data,sha256){
const digest=new Uint8Array(await crypto.subtle.digest("SHA-256",data));
return Array.from(digest,(byte)=>byte.toString(16).padStart(2,"0")).join("")===sha256;
}
async function fetchShard(url,{bytes,sha256},hashes,signal,onBytes){
const read=async(response)=>{
const data=new Uint8Array(bytes);
const reader=response.body?.getReader();
let filled=0;
for(let chunk=await reader?.read();chunk?.value;chunk=await reader?.read()){
if(filled+chunk.value.length>bytes)
throw new DiffcError("damaged", `it has more than ${bytes} bytes`);
data.set(chunk.value,filled);
filled+=chunk.value.length;
onBytes(filled);
}
if(filled<bytes)throw new DiffcError("damaged", `it has ${filled} bytes instead of ${bytes}`);
if(!(await hasHash(data,sha256)))throw new DiffcError("damaged", "it does not match its SHA-256");
return data;
};
const key=`https://diffc.invalid/${encodeURIComponent(sha256)}`;
const inCache=(use)=>
until(
(async()=>(hashes?use(await caches.open(CACHE_NAME)):undefined))().catch(()=>undefined),
signal,
);
const kept=await inCache((cache)=>cache.match(key).then((response)=>response&&read(response)));
if(kept)return kept;
const data=await download(url,"default",signal,read);
await inCache((cache)=>
cache.put(key,new Response(data)).catch(async()=>{
for(const other of await cache.keys())
if(!hashes?.includes(other.url.slice(-64)))await cache.delete(other);
await cache.put(key,new Response(data));
}),
);
return data;
}
const INDEX_FILE="artifact.json";
const FORMAT_VERSION=1;
const MAX_SHARD_BYTES=64<<20;
function checkVersion({version}){
if(version>FORMAT_VERSION){
throw new DiffcError(
"newer-format",
`The model has format version ${version}, which is newer than this diffc.js. Upgrade diffc.js.`,
);
}
}
const spellSize=(size)=>size.picture?.join("x");
class Artifact{
manifests=Object.create(null);
constructor(folder,index){
this.folder=folder;
this.index=index;
}
static async open(url,signal){
const folder=new URL(url,globalThis.location?.href);
folder.pathname=folder.pathname.replace(/(\/artifact\.json|\/)?$/, "/");
const index=await download(new URL(INDEX_FILE,folder),"no-cache",signal,async(response)=>{
const index=await response.json().catch(()=>{});
if(index?.format!=="diffc-artifact")
throw new DiffcError("not-an-artifact", "it is not a model that diffc compiled");
return index;
});
checkVersion(index);
if(
!index.stages?.every(
(stage)=>stage.sizes?.length&&stage.sizes.every((size)=>size.variants?.length),
)
){
damaged(INDEX_FILE,"lists a stage without a plan");
}
const artifact=new Artifact(folder,index);
await Promise.all(index.stages.map((stage)=>artifact.#readManifest(stage,signal)));
return artifact;
}
async #readManifest({name,pack},signal){
const manifest=await this.#read(pack,signal,JSON.parse);
if(manifest?.schema!=="diffc-pack") damaged(pack, "is not a diffc pack");
checkVersion(manifest);
if(!Array.isArray(manifest.shards)||!manifest.tensors)damaged(pack,"is not whole");
if(manifest.shards.some((shard)=>!shard.file||!shard.sha256)){
throw new DiffcError(
"no-weights",
"The model was compiled without weights. Compile it again with --weights.",
);
}
if(manifest.shards.some((shard)=>!(shard.bytes<=MAX_SHARD_BYTES)))
damaged(pack,"has a shard that is too large");
this.manifests[name]=manifest;
}
url(file){
const segments=file.split("/");
if(segments.some((segment)=>/^\.{0,2}$/.test(segment))) damaged(file, "is outside its folder");
return new URL(segments.map(encodeURIComponent).join("/"),this.folder);
}
#read(file,signal,parse){
return download(this.url(file),"no-cache",signal,async(response)=>{
const text=await response.text();
if(text.trimStart().startsWith("<"))
throw new DiffcError("damaged", "the server sent a web page in its place");
return parse(text);
});
}
async plan(variant,signal){
const plan=await this.#read(variant.plan,signal,JSON.parse);
const isWhole=
["buffers", "pipelines", "setup", "step"].every((key)=>Array.isArray(plan?.[key]))&&
plan.inputs&&
plan.outputs;
return isWhole?plan:damaged(variant.plan,"is not whole");
}
shader(file,signal){
return this.#read(file,signal,String);
}
table({file,sha256},signal){
return download(this.url(file),"default",signal,async(response)=>{
const data=await response.arrayBuffer();
if(!(await hasHash(new Uint8Array(data),sha256)))
throw new DiffcError("damaged", "it does not match its SHA-256");
return new Uint32Array(data);
});
}
stage(name){
const{stages}=this.index;
return(
stages.find((stage)=>stage.name===name)??
refuse(`The model has no stage "${name}". It has: ${stages.map((stage) => stage.name).join(", ")}.`)
);
}
size(name,wanted){
const{sizes}=this.stage(name);
const spelled=wanted&&`${wanted.width}x${wanted.height}`;
const size=sizes.find((size)=>!wanted||!size.picture||spellSize(size)===spelled);
return(
size??
refuse(`The model has no size ${spelled}. It has: ${[...new Set(sizes.map(spellSize))].join(", ")}.`)
);
}
}
const FEATURES=["subgroups", "shader-f16"];
const LIMITS=/** @type {const} */([
"maxBufferSize",
"maxStorageBufferBindingSize",
"maxStorageBuffersPerShaderStage",
"maxComputeInvocationsPerWorkgroup",
"maxComputeWorkgroupStorageSize",
"maxComputeWorkgroupsPerDimension",
]);
function checkPlatform(){
if(globalThis.isSecureContext===false){
throw new DiffcError(
"insecure-origin",
"Browsers allow WebGPU only on secure pages. Open this one over https, or from localhost.",
);
}
if(!globalThis.navigator?.gpu){
throw new DiffcError(
"no-webgpu",
"This browser has no WebGPU. Use a current Chrome, Edge, Safari or Firefox.",
);
}
}
const lostError=(cause)=>
new DiffcError("device-lost", `The connection to the GPU was lost (${cause}). Try again.`);
class Gpu{
#failure=new AbortController();
signal=this.#failure.signal;
constructor(device,info,variant){
this.device=device;
this.info=info;
this.variant=variant;
this.description=
info.description||[info.vendor,info.architecture].join(" ").trim() || "an unnamed adapter";
this.kind=
info.isFallbackAdapter||/swiftshader|llvmpipe/i.test(this.description) ? "software" : "hardware";
device.lost.then(({message})=>this.#failure.abort(lostError(message)));
device.onuncapturederror=({error})=>
this.#failure.abort(
error instanceof GPUOutOfMemoryError
?Gpu.#outOfMemory()
:new DiffcError("damaged", `The GPU rejected the model: ${error.message}`),
);
}
static async open(variant){
const adapter=await navigator.gpu.requestAdapter({powerPreference:"high-performance"});
if(!adapter){
throw new DiffcError(
"no-webgpu",
"This browser has WebGPU, but no GPU that it may use. Turn on hardware acceleration, or update the graphics driver.",
);
}
const requiredLimits=Object.fromEntries(LIMITS.map((name)=>[name,adapter.limits[name]]));
const device=await adapter
.requestDevice({
requiredFeatures:FEATURES.filter((name)=>adapter.features.has(name)),
requiredLimits,
})
.catch((error)=>{
throw lostError(error.message);
});
return new Gpu(device,adapter.info,variant);
}
static #outOfMemory(){
return new DiffcError(
"out-of-memory",
"The GPU ran out of memory. Close other tabs and programs, or choose a smaller size.",
);
}
#unmet({needs:{features,subgroup_size,limits}}){
const{device,info}=this;
const feature=features.find(
(name)=>!device.features.has(name)&&!navigator.gpu.wgslLanguageFeatures?.has(name),
);
if(feature)return`the feature "${feature}"`;
if(subgroup_size&&(info.subgroupMinSize!==subgroup_size||info.subgroupMaxSize!==subgroup_size)){
return`subgroups of exactly ${subgroup_size}`;
}
const limit=LIMITS.find((name)=>limits[name]>device.limits[name]);
return limit&&`a ${limit} of ${limits[limit]}, where it has ${device.limits[limit]}`;
}
runnable({variants}){
const chosen=variants.filter(({name})=>name===(this.variant??name));
if(!chosen.length)
refuse(
`The model has no variant "${this.variant}". It has: ${variants.map(({ name }) => name).join(", ")}.`,
);
const met=chosen.filter((variant)=>!this.#unmet(variant));
if(!met.length){
throw new DiffcError(
"unsupported-device",
`This GPU (${this.description}) cannot run the model, which needs ${this.#unmet(chosen[chosen.length - 1])}.`,
);
}
return met.sort((a,b)=>Number(a.tuned_for!==this.kind)-Number(b.tuned_for!==this.kind));
}
buffer(label,size,usage){
return this.device.createBuffer({label,size,usage:usage|GPUBufferUsage.COPY_DST});
}
async checked(file,signal,calls){
const{device}=this;
device.pushErrorScope("validation");
device.pushErrorScope("out-of-memory");
let errors;
let result;
try{
result=calls();
}finally{
errors=Promise.all([device.popErrorScope(),device.popErrorScope()]);
}
const[memory,invalid]=await this.wait(errors,signal);
if(memory)throw Gpu.#outOfMemory();
if(invalid)throw new DiffcError("damaged", `The GPU rejected ${file}: ${invalid.message}`);
return result;
}
async wait(promise,signal){
try{
return await until(promise,signal);
}catch(error){
await until(sleep(100),signal);
throw lostError(error instanceof Error?error.message:String(error));
}
}
idle(signal){
return this.wait(this.device.queue.onSubmittedWorkDone(),signal);
}
}
const SHARDS_AT_ONCE=3;
const UPLOAD_BYTES=8<<20;
async function uploadWeights(
gpu,
artifact,
{name,pack},
wanted,
weights,
{signal,isCached,onBytes},
){
const{shards,tensors}=artifact.manifests[name];
const pieces=Object.entries(tensors)
.map(([name,{data,part_of,encoding}])=>({
...data,
encoding,
weight:part_of?.weight??name,
start:part_of?.offset??0,
}))
.filter(({weight})=>wanted.has(weight));
const sizes=new Map();
for(const{weight,shard,offset,bytes,encoding}of pieces){
if(encoding!=="raw"||!(offset+bytes<=shards[shard]?.bytes))
damaged(pack,`has no place for "${weight}"`);
sizes.set(weight,(sizes.get(weight)??0)+bytes);
}
await gpu.checked(pack,signal,()=>{
for(const[weight,bytes]of sizes)
weights.set(weight,gpu.buffer(weight,bytes,GPUBufferUsage.STORAGE));
});
const hashes=Object.values(artifact.manifests).flatMap(({shards})=>
shards.map(({sha256})=>sha256??""),
);
await inPool(shards,SHARDS_AT_ONCE,signal,async({file,bytes,sha256},index,signal)=>{
const own=pieces.filter(({shard})=>shard===index);
const path=pack.replace(/[^/]*$/, () => file ?? "");
if(!own.length)return onBytes(path,bytes);
const data=await fetchShard(
artifact.url(path),
{bytes,sha256:sha256??""},
isCached?hashes:undefined,
signal,
(filled)=>onBytes(path,filled),
);
for(let first=0;first<bytes;first+=UPLOAD_BYTES){
await gpu.checked(pack,signal,()=>{
for(const{weight,offset,bytes,start}of own){
const[from,to]=[Math.max(offset,first),Math.min(offset+bytes,first+UPLOAD_BYTES)];
const buffer=weights.get(weight);
if(buffer&&from<to)
gpu.device.queue.writeBuffer(buffer,start+from-offset,data,from,to-from);
}
});
await gpu.idle(signal);
}
});
}
const SHADERS_AT_ONCE=8;
async function createPipelines(gpu,artifact,plan,signal){
const directives=(plan.enable??[]).map((extension)=>`enable ${extension};\n`).join("");
const pipelines=[];
await inPool(plan.pipelines,SHADERS_AT_ONCE,signal,async(label,index,signal)=>{
const code=directives+(await artifact.shader(label,signal));
const module=await gpu.checked(label,signal,()=>gpu.device.createShaderModule({label,code}));
const created=gpu.device.createComputePipelineAsync({label,layout:"auto",compute:{module}});
pipelines[index]=await until(created,signal).catch((error)=>{
signal.throwIfAborted();
throw new DiffcError(
"unsupported-device",
`This GPU's driver could not compile ${label}: ${error.message}`,
);
});
});
return pipelines;
}
const DISPATCHES_PER_SUBMISSION=64;
const FLOPS_PER_SUBMISSION=2**36;
const UNIFORM_ALIGNMENT=64;
const weightsOf=(dispatches)=>
new Set(dispatches.flatMap(({bindings})=>bindings.flatMap(({weight})=>weight??[])));
class Executor{
#buffers=[];
#readback;
programs={setup:[],step:[],update:[]};
#earlier=Promise.resolve();
constructor(gpu,variant,plan,weights){
this.gpu=gpu;
this.variant=variant;
this.plan=plan;
this.weights=weights;
}
async prepare(pipelines,signal){
const{gpu,plan,weights}=this;
const kept=weightsOf([...plan.setup,...plan.step]);
const lacking=(plan.derived??[]).filter(({weight})=>!weights.has(weight));
await gpu.checked(this.variant.plan,signal,()=>{
this.#buffers=plan.buffers.map((bytes)=>
gpu.buffer("activations",bytes,GPUBufferUsage.STORAGE|GPUBufferUsage.COPY_SRC),
);
const largest=Math.max(...Object.values(plan.outputs).map(({bytes})=>bytes));
this.#readback=gpu.buffer("readback",largest,GPUBufferUsage.MAP_READ);
});
for(const[index,{weight,bytes,dispatch}]of lacking.entries()){
const commands=await gpu.checked(this.variant.plan,signal,()=>{
weights.set(weight,gpu.buffer(weight,bytes,GPUBufferUsage.STORAGE));
return this.#bind(pipelines,[dispatch]);
});
await this.submit(commands,signal);
this.keepWeights(
new Set([...kept,...weightsOf(lacking.slice(index+1).map(({dispatch})=>dispatch))]),
);
}
await gpu.checked(this.variant.plan,signal,()=>{
const[setup,step,update]=[plan.setup,plan.step,plan.sampler?.update??[]].map((dispatches)=>
this.#bind(pipelines,dispatches),
);
this.programs={setup,step,update};
});
}
#bind(pipelines,dispatches){
const{device}=this.gpu;
const words=[];
const starts=dispatches.map(({numbers=[]})=>{
const start=words.length;
words.push(...numbers);
while(words.length%UNIFORM_ALIGNMENT)words.push(0);
return 4*start;
});
const uniforms=this.gpu.buffer("numbers",4*words.length,GPUBufferUsage.UNIFORM);
this.#buffers.push(uniforms);
device.queue.writeBuffer(uniforms,0,new Uint32Array(words));
return dispatches.map((dispatch,index)=>{
const{label,bindings,numbers}=dispatch;
const compiled=
pipelines[dispatch.pipeline]??damaged(this.variant.plan,"names a pipeline that it lacks");
const ranges=bindings.map((region)=>({
buffer:this.#buffer(region),
offset:region.offset,
size:region.bytes,
}));
if(numbers)
ranges.push({buffer:uniforms,offset:starts[index],size:16*Math.ceil(numbers.length / 4)});
const entries=ranges.map((resource,binding)=>({binding,resource}));
return{
...dispatch,
compiled,
group:device.createBindGroup({label,layout:compiled.getBindGroupLayout(0),entries}),
};
});
}
#buffer(region){
const buffer=
region?.weight===undefined?this.#buffers[region?.buffer??-1]:this.weights.get(region.weight);
return buffer&&region.offset+region.bytes<=buffer.size
?buffer
:damaged(this.variant.plan,"points outside its buffers");
}
write(region,values){
const buffer=this.#buffer(region);
const data=values?new Float32Array(values):new Float32Array(region.bytes / 4);
if(data.byteLength!==region.bytes)damaged(this.variant.plan,"gives an input the wrong size");
this.gpu.device.queue.writeBuffer(buffer,region.offset,data);
}
async submit(commands,signal){
const{device}=this.gpu;
for(let next=0;next<commands.length;){
signal.throwIfAborted();
const encoder=device.createCommandEncoder();
const pass=encoder.beginComputePass();
let work=0;
for(const{compiled,group,workgroups,flops=0}of commands.slice(
next,
next+DISPATCHES_PER_SUBMISSION,
)){
if(work>0&&work+flops>FLOPS_PER_SUBMISSION)break;
pass.setPipeline(compiled);
pass.setBindGroup(0,group);
pass.dispatchWorkgroups(...workgroups);
work+=flops;
next++;
}
pass.end();
device.queue.submit([encoder.finish()]);
const earlier=this.#earlier;
this.#earlier=device.queue.onSubmittedWorkDone().catch(()=>{});
await this.gpu.wait(earlier,signal);
}
}
async read(region,signal){
const{device}=this.gpu;
const[buffer,readback]=[this.#buffer(region),/** @type {GPUBuffer} */(this.#readback)];
const encoder=device.createCommandEncoder();
encoder.copyBufferToBuffer(buffer,region.offset,readback,0,region.bytes);
device.queue.submit([encoder.finish()]);
try{
const mapped=readback.mapAsync(GPUMapMode.READ,0,region.bytes);
return await this.gpu.wait(
mapped.then(()=>new Float32Array(readback.getMappedRange(0,region.bytes).slice(0))),
signal,
);
}finally{
readback.unmap();
}
}
keepWeights(names){
for(const[name,buffer]of this.weights){
if(names.has(name))continue;
buffer.destroy();
this.weights.delete(name);
}
}
freeBuffers(){
for(const buffer of[...this.#buffers,this.#readback])buffer?.destroy();
}
free(){
this.freeBuffers();
this.keepWeights(new Set());
}
}
const extentOf=({shape},count)=>(count / elements(shape))*shape[1];
function fits(port,count,given){
const extent=Math.round(extentOf(port,count));
const shape=
port.length&&extent>=1&&extent<=port.shape[1]?port.shape.with(1,extent):port.shape;
return count===elements(shape)&&`${given ?? shape}` === `${shape}`;
}
function matchInputs(stage,inputs){
const tensors={};
const shapes={};
for(const[name,input]of Object.entries(inputs??{})){
const{data,shape}=
typeof input==="object" && input && "data"in input?input:{data:input,shape:undefined};
const values=/** @type {ArrayLike<number | bigint>} */(
typeof data==="object" && data ? data : [/** @type {Values} */(data)]
);
tensors[name]=values instanceof Float32Array?values.slice():Float32Array.from(values,Number);
shapes[name]=shape;
if(!tensors[name].every(Number.isFinite))
refuse(`The input "${name}" holds a value that is not a finite number.`);
}
const takes=({inputs:ports})=>
Object.keys(tensors).every((name)=>ports.some((port)=>port.name===name))&&
ports.every((port)=>
tensors[port.name]?fits(port,tensors[port.name].length,shapes[port.name]):port.optional,
);
const[size,...others]=stage.sizes.filter(takes);
if(!size){
const offers=stage.sizes.map(({inputs})=>
inputs.map(({name,shape})=>`${name} [${shape}]`).join(", "),
);
refuse(`The inputs do not fit the stage "${stage.name}", which takes ${offers.join("; or ")}.`);
}
if(others.length)
refuse(
`The inputs fit both ${spellSize(size)} and ${spellSize(others[0])}. Give them as { data, shape }.`,
);
for(const{name,ids_below}of size.inputs){
if(ids_below&&tensors[name]?.some((id)=>!Number.isInteger(id)||id<0||id>=ids_below)){
refuse(`The input "${name}" must hold whole numbers below ${ids_below}.`);
}
}
return{size,tensors};
}
function writeInputs(executor,size,tensors){
const regions=executor.plan.inputs;
for(const port of size.inputs){
let values=tensors[port.name];
if(values&&port.length){
const padded=new Float32Array(elements(port.shape));
const[batch]=port.shape;
const used=values.length / batch;
for(let item=0;item<batch;item++)
padded.set(values.subarray(item*used,(item+1)*used),(item*padded.length)/ batch);
executor.write(regions[port.length],[Math.round(extentOf(port,values.length))]);
values=padded;
}
executor.write(regions[port.name],values);
}
}
const shardBytes=(artifact,stage)=>
sum(artifact.manifests[stage].shards.map(({bytes})=>bytes));
function finite(stage,values){
if(values.every(Number.isFinite))return values;
throw new DiffcError(
"not-finite",
`The model's ${stage} gave a value that is not finite, so there is no result. Check its weights, or compile it with --precision f32.`,
);
}
class Stages{
#loaded=new Map();
#isCramped=false;
constructor(gpu,artifact,isCached){
this.gpu=gpu;
this.artifact=artifact;
this.isCached=isCached;
for(const{sizes}of artifact.index.stages)gpu.runnable(sizes[0]);
}
unload(isDropped){
for(const[name,executor]of this.#loaded){
if(!isDropped(name))continue;
executor.free();
this.#loaded.delete(name);
}
}
#ready(name,size){
const executor=this.#loaded.get(name);
return executor&&size.variants.includes(executor.variant)?executor:undefined;
}
async preload(wanted,call){
const lacking=wanted.filter(([name,size])=>this.gpu.runnable(size)&&!this.#ready(name,size));
const loading=this.#loading(
lacking.map(([name])=>name),
call,
);
for(const[name,size]of lacking){
if(!this.#isCramped)await this.#fit(name,size,loading);
}
}
async executor(name,size,call){
return this.#ready(name,size)??this.#fit(name,size,this.#loading([name],call));
}
#loading(names,{signal,onProgress}){
const total=sum(names.map((name)=>shardBytes(this.artifact,name)));
const seen=new Map();
let loaded=0;
if(total)onProgress?.({loaded,total});
const onBytes=(shard,bytes)=>{
const more=bytes-(seen.get(shard)??0);
if(more<=0)return;
seen.set(shard,bytes);
loaded+=more;
const progress={loaded,total};
queueMicrotask(()=>onProgress?.(progress));
};
return{signal,isCached:this.isCached,onBytes};
}
async #fit(name,size,loading){
const variants=this.gpu.runnable(size);
const lean=variants.find((variant)=>variant.name.endsWith("-lean"));
for(let variant=variants[0];;){
if(this.#isCramped)this.unload((other)=>other!==name);
try{
return await this.#load(this.artifact.stage(name),variant,loading);
}catch(error){
if(!hasCode(error,"out-of-memory")||loading.signal.aborted)throw error;
if(this.#loaded.size)this.#isCramped=true;
else if(lean&&variant!==lean)variant=lean;
else throw error;
}
}
}
async #load(stage,variant,loading){
const{gpu,artifact}=this;
const plan=await artifact.plan(variant,loading.signal);
const earlier=this.#loaded.get(stage.name);
earlier?.freeBuffers();
this.#loaded.delete(stage.name);
const executor=new Executor(gpu,variant,plan,earlier?.weights??new Map());
try{
const{weights}=executor;
const sources=(plan.derived??[])
.filter(({weight})=>!weights.has(weight))
.map(({dispatch})=>dispatch);
const needed=weightsOf([...plan.setup,...plan.step,...sources]);
executor.keepWeights(needed);
const wanted=new Set([...needed].filter((name)=>!weights.has(name)));
let pipelines=[];
await together(loading.signal,[
(signal)=>uploadWeights(gpu,artifact,stage,wanted,weights,{...loading,signal}),
async(signal)=>{
pipelines=await createPipelines(gpu,artifact,plan,signal);
},
]);
await executor.prepare(pipelines,loading.signal);
}catch(error){
executor.free();
throw error;
}
this.#loaded.set(stage.name,executor);
return executor;
}
async run(name,size,inputs,call){
const executor=await this.executor(name,size,call);
writeInputs(executor,size,inputs);
await executor.submit([...executor.programs.setup,...executor.programs.step],call.signal);
const outputs={};
for(const port of size.outputs){
outputs[port.name]=finite(name,await executor.read(executor.plan.outputs[port.name],call.signal));
}
return outputs;
}
}
const STATE_WORDS=624;
const BLOCK=16;
class Noise{
#state=new Uint32Array(STATE_WORDS);
#next=0;
#spare=[];
constructor(seed){
const state=this.#state;
state[0]=Number(BigInt.asUintN(32,BigInt(seed)));
for(let i=1;i<STATE_WORDS;i++)
state[i]=Math.imul(1812433253,state[i-1]^(state[i-1]>>>30))+i;
}
#word(){
const[state,at]=[this.#state,this.#next];
this.#next=(at+1)%STATE_WORDS;
const mixed=(state[at]&0x80000000)|(state[this.#next]&0x7fffffff);
state[at]=state[(at+397)%STATE_WORDS]^(mixed>>>1)^(mixed&1?0x9908b0df:0);
let word=state[at]^(state[at]>>>11);
word^=(word<<7)&0x9d2c5680;
word^=(word<<15)&0xefc60000;
return(word^(word>>>18))>>>0;
}
#single(){
const uniform=()=>((this.#word()&0x1fffff)*2**32+this.#word())/ 2**53;
if(!this.#spare.length){
const angle=2*Math.PI*uniform();
const radius=Math.sqrt(-2*Math.log1p(-uniform()));
this.#spare=[radius*Math.sin(angle),radius*Math.cos(angle)];
}
return this.#spare.pop()??0;
}
draw(count){
const values=new Float32Array(count);
if(count<BLOCK)return values.map(()=>this.#single());
const fill=(part)=>{
for(let i=0;i<part.length;i++)part[i]=(this.#word()&0xffffff)/ 2**24;
for(let first=0;first+BLOCK<=part.length;first+=BLOCK){
for(let i=first;i<first+BLOCK / 2;i++){
const radius=Math.sqrt(-2*Math.log(1-part[i]));
const angle=Math.fround(Math.fround(2*Math.PI)*part[i+BLOCK / 2]);
part[i]=radius*Math.cos(angle);
part[i+BLOCK / 2]=radius*Math.sin(angle);
}
}
};
fill(values);
if(count%BLOCK)fill(values.subarray(count-BLOCK));
return values;
}
}
const SYMBOLS=512;
const WORDS=
/(<\|)(startoftext|endoftext)(\|>)|'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\p{White_Space}\p{L}\p{N}]+/gu;
const normalize=(text)=>Array.from(text.normalize("NFC"), (letter) => letter.toLowerCase()).join("");
const pairKey=(left,right)=>left*2**24+right;
function createTokenizer({added},table){
const places=new Map();
for(let at=SYMBOLS;at+2<table.length;at+=3)places.set(pairKey(table[at],table[at+1]),at);
const merge=(word)=>{
const bytes=new TextEncoder().encode(word);
const ids=Array.from(bytes,(byte,at)=>table[byte+(at+1===bytes.length?SYMBOLS / 2:0)]);
const rank=(at)=>places.get(pairKey(ids[at],ids[at+1]))??table.length;
const ranks=ids.map((_,at)=>rank(at));
for(;;){
let best=0;
for(let at=1;at<ranks.length;at++)if(ranks[at]<ranks[best])best=at;
if(ranks[best]===table.length)return ids;
ids.splice(best,2,table[ranks[best]+2]);
ranks.splice(best,2,rank(best));
if(best)ranks[best-1]=rank(best-1);
}
};
const aroundAdded=(normalized,between)=>{
const own=added.filter((token)=>token.normalized===normalized&&token.text);
const ids=new Map(own.map(({text,id})=>[normalized?normalize(text):text,id]));
const escaped=[...ids.keys()]
.sort((a,b)=>b.length-a.length)
.map((text)=>text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
const pattern=new RegExp(`(${escaped.join("|") || "(?!)"})`);
return(/** @type {string} */ text)=>
text.split(pattern).flatMap((part,index)=>(index%2?(ids.get(part)??[]):between(part)));
};
const ofNormalized=aroundAdded(true,(text)=>
[...text.matchAll(WORDS)].flatMap((match)=>(match[1]?match.slice(1):match[0])).flatMap(merge),
);
return aroundAdded(false,(text)=>ofNormalized(normalize(text)));
}
const LONGEST_TOKEN=64;
const tokenizers=new WeakMap();
async function tokenize(artifact,text,{prompt,negative},signal){
const prompts={
"negative prompt": negative ?? (text.zero_negative ? undefined : ""),
prompt:prompt??"",
};
const all=[];
for(const{tokenizer}of text.encoders){
const encode=
tokenizers.get(tokenizer)??createTokenizer(tokenizer,await artifact.table(tokenizer,signal));
tokenizers.set(tokenizer,encode);
all.push(
Object.entries(prompts).map(([which,words])=>{
if(words===undefined)return undefined;
if(typeof words!=="string") refuse(`The ${which} must be a string.`);
const ids=
words.replace(/\s/g, "").length>LONGEST_TOKEN*text.max_tokens?undefined:encode(words);
if(ids&&ids.length<=text.max_tokens)return ids;
return refuse(
`The ${which} is ${ids ? `${ids.length} tokens` : `${words.length} characters`} long, but the model takes ${text.max_tokens} tokens. Shorten it.`,
);
}),
);
}
return all;
}
async function encodePrompts(job,text,all,batch){
const[length,room]=[text.chunk,text.chunk-2];
const used=all.map((pair)=>pair.slice(2-batch));
const chunks=Math.ceil(Math.max(1,...used.flat().map((ids)=>ids?.length??0))/ room);
const inputs={};
const rows=list(batch*chunks*length,()=>[]);
for(const[index,{stage,tokenizer}]of text.encoders.entries()){
const runs=[];
for(const ids of used[index]){
for(let chunk=0;chunk<chunks;chunk++){
const framed=[
tokenizer.start,
...(ids??[]).slice(chunk*room,(chunk+1)*room),
tokenizer.end,
];
const input_ids=Float32Array.from({length},(_,at)=>framed[at]??tokenizer.pad);
runs.push(ids&&(await job.run(stage,{input_ids})));
}
}
const last=/** @type {Tensors} */(runs.at(-1));
const endToEnd=(runs,output)=>
joined(runs.map((run)=>run?.[output]??new Float32Array(last[output].length)));
const states=endToEnd(runs,"hidden_states");
const width=states.length / rows.length;
for(const[at,row]of rows.entries())row.push(states.subarray(at*width,(at+1)*width));
if(last.text_embeds)
inputs.text_embeds=endToEnd(
runs.filter((_,at)=>at%chunks===0),
"text_embeds",
);
}
inputs.encoder_hidden_states=joined(rows.flat());
return inputs;
}
function toImageData(planes,{width,height}){
const area=width*height;
const channels=planes.length / area;
const pixels=new Uint8ClampedArray(4*area).fill(255);
const sources=channels<3?[0,0,0,1].slice(0,channels+2):[0,1,2,3].slice(0,channels);
for(const[byte,plane]of sources.entries()){
for(let at=0;at<area;at++)
pixels[4*at+byte]=Math.fround(Math.fround(planes[plane*area+at]/ 2+0.5)*255);
}
return new ImageData(pixels,width,height);
}
async function decodePicture(source,what){
if("data" in Object(source)) return /** @type {ImageData} */(source);
return createImageBitmap(source).catch(()=>refuse(`The ${what} cannot be read as a picture.`));
}
async function toPixels(picture,{width,height}){
if("data"in picture&&picture.width===width&&picture.height===height)return picture.data;
const bitmap=await createImageBitmap(picture,{
resizeWidth:width,
resizeHeight:height,
resizeQuality:"high",
});
const context=/** @type {OffscreenCanvasRenderingContext2D} */(
new OffscreenCanvas(width,height).getContext("2d")
);
context.drawImage(bitmap,0,0);
bitmap.close();
return context.getImageData(0,0,width,height).data;
}
const LATENT_COLOURS=[
[0.3512,0.2297,0.3227,0.325,0.4974,0.235,-0.2829,0.1762,0.2721,-0.212,-0.2616,-0.7177],
[0.3651,0.4232,0.4341,-0.2533,-0.0042,0.1068,0.1076,0.1111,-0.0362,-0.3165,-0.2492,-0.2188],
];
function preview(sampling,{signal,noise},sample,predictions,guidance,[,,height,width]){
const norm=Math.hypot(signal,noise);
const[ofSample,ofPrediction]={
epsilon:[1 / signal, -noise / signal],
v_prediction:[signal / norm ** 2, -noise / norm],
sample:[0,1],
}[sampling.prediction];
const prompted=predictions.subarray(-sample.length);
const clean=sample.map(
(value,at)=>
ofSample*value+ofPrediction*(predictions[at]+guidance*(prompted[at]-predictions[at])),
);
if(!sampling.latents)return toImageData(clean,{width,height});
const colours=LATENT_COLOURS[sampling.text?.encoders.length===2?1:0];
const area=width*height;
const planes=new Float32Array(3*area);
for(const[index,share]of colours.entries()){
const[from,to]=[Math.floor(index / 3)*area,(index%3)*area];
for(let at=0;at<area;at++)planes[to+at]+=share*(clean[from+at]??0);
}
return toImageData(planes,{width,height});
}
const HISTORY_PLANES=5;
const LARGEST_F32=3.4028234e38;
const f32=Math.fround;
const noCoefficients=()=>({
cleanFromSample:0,
cleanFromPrediction:0,
clip:LARGEST_F32,
sample:0,
clean:0,
prediction:0,
noise:0,
history:list(HISTORY_PLANES,()=>({weight:0,keep:1,fromSample:0,fromPrediction:0})),
});
const storePlane=({history},plane,fromSample,fromPrediction)=>
Object.assign(history[plane],{keep:0,fromSample,fromPrediction});
const levelAt=(alpha)=>({signal:Math.sqrt(alpha),noise:Math.sqrt(1-alpha)});
class Course{
constructor(sampling,schedule,count,skipped){
this.schedule=schedule;
this.prediction=sampling.prediction;
this.count=count;
this.skipped=skipped;
this.alphas=sampling.alphas_cumprod.map(f32);
if(schedule.zero_snr){
const roots=this.alphas.map((alpha)=>f32(Math.sqrt(alpha)));
const[first,last]=[roots[0],roots[roots.length-1]];
this.alphas=roots.map((root)=>f32(f32(f32(root-last)*f32(first / f32(first-last)))**2));
}
this.stride=Math.floor(this.alphas.length / count);
}
spaced(points){
const{spacing,steps_offset}=this.schedule;
const trained=this.alphas.length;
const timesteps=list(this.count,(index)=>{
if(spacing==="leading") return (points - 1 - index) * Math.floor(trained / points)+steps_offset;
if(spacing==="linspace")
return Math.min(trained-1,(points-1-index)*((trained-1)/ Math.max(points-1,1)));
return roundEven(trained+index*(trained-trained / this.count-trained))-1;
});
if(timesteps[0]>=trained)
refuse(`${this.count} steps start past the model's last timestep. Take fewer.`);
return timesteps;
}
timesteps(){
return this.spaced(this.count).map(roundEven);
}
alphaOrFinal(timestep){
return this.alphas[timestep]??(this.schedule.set_alpha_to_one?1:this.alphas[0]);
}
denoising({signal,noise}){
const[cleanFromSample,cleanFromPrediction]={
epsilon:[1 / signal, -noise / signal],
v_prediction:[signal,-noise],
sample:[0,1],
}[this.prediction];
return{
...noCoefficients(),
cleanFromSample,
cleanFromPrediction,
clip:this.schedule.clip??LARGEST_F32,
};
}
step(timestep,coefficients,drawsNoise=false){
return{timestep,level:levelAt(this.alphas[timestep]),inputScale:1,drawsNoise,coefficients};
}
table(step,firstDeviation=1){
return{steps:list(this.count-this.skipped,(index)=>step(index+this.skipped)),firstDeviation};
}
}
const DATA_DEVIATION=0.5;
function ddpm(course){
const timesteps=course.timesteps();
return course.table((index)=>{
const timestep=timesteps[index];
const[alpha,next]=[course.alphas[timestep],course.alphas[timesteps[index+1]]??1];
const beta=1-f32(alpha / next);
const variance=course.schedule.variance==="fixed_large" ? beta : ((1 - next) /(1-alpha))*beta;
const coefficients={
...course.denoising(levelAt(alpha)),
sample:(Math.sqrt(1-beta)*(1-next))/(1-alpha),
clean:(Math.sqrt(next)*beta)/(1-alpha),
noise:timestep?Math.sqrt(variance):0,
};
return course.step(timestep,coefficients,timestep>0);
});
}
function ddim(course){
const timesteps=course.timesteps();
return course.table((index)=>{
const timestep=timesteps[index];
const[now,next]=[course.alphas[timestep],course.alphaOrFinal(timestep-course.stride)].map(levelAt);
const[fromSample,fromPrediction]={
epsilon:[0,1],
v_prediction:[now.noise,now.signal],
sample:[1 / now.noise, -now.signal / now.noise],
}[course.prediction];
return course.step(timestep,{
...course.denoising(now),
sample:next.noise*fromSample,
clean:next.signal,
prediction:next.noise*fromPrediction,
});
});
}
function lcm(course){
const{alphas,count,schedule}=course;
const distilled=Math.min(schedule.original_steps,alphas.length);
if(count>distilled)refuse(`lcm takes 1 to ${distilled} steps with this model, not ${count}.`);
const timesteps=list(
count,
(index)=>
(distilled-Math.floor(index*(distilled / count))) * Math.floor(alphas.length / distilled)-1,
);
return course.table((index)=>{
const timestep=timesteps[index];
const scaled=timestep*schedule.timestep_scaling;
const norm=Math.hypot(scaled,DATA_DEVIATION);
const{signal,noise}=levelAt(alphas[timesteps[index+1]]??1);
const coefficients={
...course.denoising(levelAt(alphas[timestep])),
sample:signal*(DATA_DEVIATION / norm)**2,
clean:(signal*scaled)/ norm,
noise,
};
return course.step(timestep,coefficients,index+1<count);
});
}
const PAST=3;
const SAVED_SAMPLE=3;
const RUNNING_SUM=4;
const ADAMS_BASHFORTH=[
[1],
[3 / 2, -1 / 2],
[23 / 12, -16 / 12, 5 / 12],
[55 / 24, -59 / 24, 37 / 24, -9 / 24],
];
function transfer(course,alpha,next){
const ofSample=Math.sqrt(next / alpha);
const ofNoise=(alpha-next)/(alpha*Math.sqrt(1-next)+Math.sqrt(alpha*(1-alpha)*next));
const{signal,noise}=levelAt(alpha);
return{
epsilon:[ofSample,ofNoise],
v_prediction:[ofSample+ofNoise*noise,ofNoise*signal],
sample:[ofSample+ofNoise / noise, (-ofNoise * signal) / noise],
}[course.prediction];
}
function pndm(course){
const{alphas,stride}=course;
const[timesteps,half]=[course.timesteps(),stride>>1];
const isShort=course.schedule.skip_prk_steps||course.count<=PAST;
const rungeKutta=list(isShort?0:PAST,(at)=>[
timesteps[at],
timesteps[at+1]+half,
timesteps[at+1]+half,
timesteps[at+1],
]).flat();
if(isShort)timesteps.splice(1,0,...timesteps.slice(1,2));
else timesteps.splice(0,PAST,...rungeKutta);
let stored=0;
const steps=timesteps.slice(course.skipped).map((timestep,run)=>{
const c={...noCoefficients(),sample:1,prediction:1};
const remember=()=>{
storePlane(c,stored++%PAST,0,1);
storePlane(c,SAVED_SAMPLE,1,0);
};
let[from,to]=[timestep,timestep-stride];
if(run<rungeKutta.length){
[from,to]=[rungeKutta[run-(run%4)],timestep-(run%2?0:half)];
if(run%4===0){
remember();
storePlane(c,RUNNING_SUM,0,1 / 6);
}else if(run%4===3){
[c.sample,c.prediction,c.history[RUNNING_SUM].weight]=[0,1 / 6,1];
}else{
[c.sample,c.history[RUNNING_SUM].fromPrediction]=[0,1 / 3];
}
}else if(run===1){
[from,to]=[Math.min(timestep+stride,alphas.length-1),timestep];
[c.sample,c.prediction,c.history[0].weight]=[0,0.5,0.5];
}else{
const weights=ADAMS_BASHFORTH[Math.min(stored,PAST)];
c.prediction=weights[0];
for(let age=1;age<weights.length;age++)c.history[(stored-age)%PAST].weight=weights[age];
remember();
}
const[ofSample,ofMix]=transfer(course,alphas[from],course.alphaOrFinal(to));
c.prediction*=ofMix;
for(const plane of c.history)plane.weight*=ofMix;
c.history[SAVED_SAMPLE].weight=(1-c.sample)*ofSample;
c.sample*=ofSample;
return course.step(timestep,c);
});
return{steps,firstDeviation:1};
}
const KARRAS_RHO=7;
const SHORT_RUN=15;
const sigmaCurve=({alphas,schedule})=>
alphas.map((own)=>{
const alpha=own||(schedule.zero_snr?2**-24:0);
return f32(Math.sqrt(f32(f32(1-alpha)/ alpha)));
});
const sigmaAt=(curve,timestep)=>
curve[Math.floor(timestep)]+(curve[Math.ceil(timestep)]-curve[Math.floor(timestep)])*(timestep%1);
function timestepAt(curve,sigma){
const low=Math.min(
Math.max(
curve.findLastIndex((own)=>own<=sigma),
0,
),
curve.length-2,
);
return low+Math.min(Math.max(Math.log(sigma / curve[low]) / Math.log(curve[low + 1] / curve[low]),0),1);
}
function sigmaPoints({schedule,count},curve,timesteps,ends){
const[first,last]=[schedule.sigma_max??ends[0],schedule.sigma_min??ends[1]];
const sigmas=list(count,(index)=>{
const between=(from,to)=>from+((to-from)*index)/ Math.max(count-1,1);
if(schedule.sigmas==="karras")
return between(first**(1 / KARRAS_RHO), last ** (1 / KARRAS_RHO))**KARRAS_RHO;
if(schedule.sigmas==="exponential")return Math.exp(between(Math.log(first),Math.log(last)));
return sigmaAt(curve,timesteps[index]);
});
return[
schedule.sigmas==="trained"?timesteps:sigmas.map((sigma)=>timestepAt(curve,sigma)),
[...sigmas,schedule.ends_at_zero?0:curve[0]],
];
}
const signalAt=(sigma)=>1 / Math.hypot(sigma,1);
const unitLevel=(sigma)=>({signal:signalAt(sigma),noise:sigma*signalAt(sigma)});
function euler(course,isAncestral){
const[curve,spaced]=[sigmaCurve(course),course.spaced(course.count)];
const[timesteps,sigmas]=sigmaPoints(course,curve,spaced,[
sigmaAt(curve,spaced[0]),
sigmaAt(curve,spaced[course.count-1]),
]);
const largest=Math.max(...sigmas);
const step=(index)=>{
const[sigma,next]=sigmas.slice(index);
const down=isAncestral?(next*next)/ sigma:next;
const coefficients={
...course.denoising(unitLevel(sigma)),
sample:down / sigma,
clean:1-down / sigma,
noise:Math.sqrt(Math.max(next*next-down*down,0)),
};
coefficients.cleanFromSample*=signalAt(sigma);
return{
timestep:timesteps[index],
level:{signal:1,noise:sigma},
inputScale:signalAt(sigma),
drawsNoise:isAncestral,
coefficients,
};
};
return course.table(step,course.schedule.spacing==="leading"?Math.hypot(largest,1):largest);
}
function dpmSolver(course){
const{count,schedule}=course;
const[curve,{solver}]=[sigmaCurve(course),schedule];
const[timesteps,sigmas]=sigmaPoints(course,curve,course.spaced(count+1).map(roundEven),[
curve[curve.length-1],
curve[0],
]);
const endsPlainly=
solver.euler_at_final||(solver.lower_order_final&&count<SHORT_RUN)||schedule.ends_at_zero;
return course.table((index)=>{
const[sigma,next]=sigmas.slice(index);
const length=Math.log(sigma / next);
const decay=solver.stochastic?2*length:length;
const gain=-Math.expm1(-decay);
let slope=0;
if(
solver.second_order&&
index>course.skipped&&
!(endsPlainly&&index+1===count)&&
length&&
sigmas[index-1]!==sigma
){
slope=
(signalAt(next)*(solver.heun?1-gain / decay : gain / 2) * length) /
Math.log(sigmas[index-1]/ sigma);
}
const coefficients={
...course.denoising(unitLevel(sigma)),
sample:(signalAt(next)/ signalAt(sigma))*Math.exp(-decay),
clean:signalAt(next)*gain+slope,
noise:solver.stochastic?next*signalAt(next)*Math.sqrt(gain):0,
};
storePlane(coefficients,0,coefficients.cleanFromSample,coefficients.cleanFromPrediction).weight=
-slope;
const timestep=(solver.rounds_timesteps?roundEven:Math.trunc)(timesteps[index]);
return{timestep,level:unitLevel(sigma),inputScale:1,drawsNoise:solver.stochastic,coefficients};
});
}
const SAMPLERS={
ddpm,
ddim,
pndm,
lcm,
euler:(course)=>euler(course,false),
"euler-a":(course)=>euler(course,true),
"dpm++2m":dpmSolver,
"dpm++2m-karras":dpmSolver,
};
function tableRow({steps},index,guidance){
const c=steps[index].coefficients;
const{level,inputScale}=steps[index+1]??{level:levelAt(1),inputScale:1};
const history=c.history.flatMap(({weight,keep,fromSample,fromPrediction})=>[
weight,
keep,
fromSample,
fromPrediction,
]);
return[
guidance,
c.cleanFromSample,
c.cleanFromPrediction,
c.clip,
c.sample,
c.clean,
c.prediction,
c.noise,
level.signal,
level.noise,
inputScale,
...history,
];
}
function buildTable(sampling,schedule,sampler,count,skipped){
const build=SAMPLERS[sampler]??refuse(`This diffc.js has no sampler "${sampler}". Upgrade it.`);
const table=build(new Course(sampling,schedule,count,skipped));
const broken=table.steps.find((_,index)=>!tableRow(table,index,1).every(Number.isFinite));
if(broken)
refuse(
`${sampler} divides by zero at timestep ${broken.timestep} of this model's schedule. Take fewer steps.`,
);
return table;
}
const DEFAULT_STRENGTH=0.8;
const bareName=(name)=>
String(name)
.toLowerCase()
.replace(/^k|[\s_-]/g, "")
.replace("dpmpp", "dpm++")
.replace("ancestral", "a")
.replace("plms", "pndm");
function checkRequest(index,{prompt,negative,image,mask,seed=0,...settings}){
const sampling=
index.sampling??refuse(`This model cannot paint: ${index.cannot_paint ?? "it has no denoiser"}.`);
const{text,latents,samplers}=sampling;
if(!text&&(prompt||negative||settings.guidance!==undefined))
refuse("This model takes no prompt, negative prompt or guidance.");
if(!latents&&image)refuse("This model paints only from noise, and takes no image.");
if(!image&&(mask||settings.strength!==undefined))
refuse("A mask and a strength edit a picture. Give that as the image.");
if(latents?.inpaints&&!mask)refuse("This is an inpainting model, which needs an image and a mask.");
if(typeof seed==="bigint"?seed<0:!Number.isSafeInteger(seed)||seed<0)
refuse(`The seed is ${seed}. It must be a whole number, from 0 up.`);
const guidance=text?(settings.guidance??text.default_guidance):undefined;
if(text&&!Number.isFinite(guidance))refuse(`The guidance is ${guidance}. It must be a finite number.`);
const names=Object.keys(samplers);
const sampler=names.find(
(name)=>bareName(name)===bareName(settings.sampler??sampling.default_sampler),
);
if(!sampler)refuse(`There is no sampler "${settings.sampler}". Choose one of: ${names.join(", ")}.`);
const schedule=samplers[sampler];
if(typeof schedule==="string")refuse(schedule);
const steps=settings.steps??sampling.default_steps;
const most=sampling.alphas_cumprod.length;
if(!(Number.isInteger(steps)&&steps>=1&&steps<=most))
refuse(`This model takes 1 to ${most} steps, not ${steps}.`);
const strength=settings.strength??(image&&!mask?DEFAULT_STRENGTH:1);
if(!(strength>0&&strength<=1))
refuse(`The strength is ${strength}. It must be above 0, and at most 1.`);
const taken=Math.floor(steps*strength);
if(!taken)refuse(`A strength of ${strength} leaves none of ${steps} steps. Raise either.`);
return{
sampling,
seed,
guidance,
strength,
table:buildTable(sampling,schedule,sampler,steps,steps-taken),
};
}
async function prepareStart(job,image,mask){
const{table,strength,sampling}=job.request;
const draw=()=>job.noise.draw(elements(job.latent));
const fromNoise=(noise)=>noise.map((value)=>value*table.firstDeviation);
if(!image)return{state:fromNoise(draw())};
const{width,height}=job.picture;
const area=width*height;
const isRepainted=(pixel)=>
!!mask&&2126*mask[4*pixel]+7152*mask[4*pixel+1]+722*mask[4*pixel+2]>=1_280_000;
const encode=async(isHidden)=>{
const sample=new Float32Array(3*area).map((_,at)=>
isHidden(at%area)?0:(2*image[4*(at%area)+Math.floor(at / area)]) / 255-1,
);
return(await job.run("vae_encoder",{sample,noise:draw()})).latents;
};
const inpaints=sampling.latents?.inpaints;
const startsFromNoise=mask&&strength===1;
const original=startsFromNoise&&inpaints?new Float32Array():await encode(()=>false);
const noise=draw();
const{level}=table.steps[0];
const state=startsFromNoise
?fromNoise(noise)
:original.map((value,at)=>level.signal*value+level.noise*noise[at]);
if(!mask)return{state};
const[,channels,rows,columns]=job.latent;
const repainted=list(rows*columns,(at)=>
Number(
isRepainted(
Math.floor((Math.floor(at / columns) * height) / rows)*width+
Math.floor(((at%columns)*width)/ columns),
),
),
);
if(inpaints)return{state,extraChannels:joined([repainted,await encode(isRepainted)])};
draw();
return{
state,
edit:joined([...list(channels,()=>repainted.map((value)=>1-value)),original,noise]),
};
}
async function denoise({stages,call,request,noise,latent,batch},size,start,inputs,onStep){
const{table,sampling,guidance=1}=request;
const executor=await stages.executor("unet",size,call);
const{plan,programs}=executor;
const sampler=plan.sampler??damaged(executor.variant.plan,"has no sampler");
let{state}=start;
const item=joined([state.map((value)=>value*table.steps[0].inputScale),start.extraChannels??[]]);
writeInputs(executor,size,{...inputs,sample:joined(list(batch,()=>item))});
executor.write(sampler.state,state);
executor.write(sampler.edit,start.edit);
for(const region of[sampler.noise,sampler.history,sampler.fault])executor.write(region);
await executor.submit(programs.setup,call.signal);
for(const[index,{timestep,drawsNoise,level}]of table.steps.entries()){
executor.write(plan.inputs.timestep,[timestep]);
executor.write(sampler.coefficients,tableRow(table,index,guidance));
if(drawsNoise)executor.write(sampler.noise,noise.draw(state.length));
await executor.submit([...programs.step,...programs.update],call.signal);
if(onStep){
const guess=preview(
sampling,
level,
state,
await executor.read(plan.outputs.out_sample,call.signal),
guidance,
latent,
);
state=await executor.read(sampler.state,call.signal);
onStep({step:index+1,steps:table.steps.length,preview:guess});
}
}
const[fault]=await executor.read(sampler.fault,call.signal);
return finite(
"unet",
fault?Float32Array.of(Number.NaN):await executor.read(sampler.state,call.signal),
);
}
function sizeFor(artifact,name,picture,guidance=1){
const single=artifact.size(name,picture);
if(name!=="unet" || guidance <= 1 || single.inputs.some((port) => port.name === "guidance_scale"))
return single;
const isDouble=(size)=>
spellSize(size)===spellSize(single)&&
size.inputs.some(({name,shape})=>name==="sample"&&shape[0]===2);
return artifact.stage(name).sizes.find(isDouble)??damaged(INDEX_FILE,"has no plan for guidance");
}
function paintingStages({index:{sampling}},isEdit){
const encoders=sampling?.text?.encoders.map(({stage})=>stage)??[];
return[
...encoders,
...(isEdit?["vae_encoder"]:[]),
"unet",
...(sampling?.latents?["vae_decoder"]:[]),
];
}
async function paint(stages,settings,call){
const{artifact}=stages;
const request=checkRequest(artifact.index,settings);
const{sampling,guidance}=request;
const own=settings.image&&(await decodePicture(settings.image,"image"));
const hasOwn=artifact
.stage("unet")
.sizes.some((size)=>spellSize(size)===`${own?.width}x${own?.height}`);
const size=sizeFor(artifact,"unet",settings.size??(hasOwn?own:undefined),guidance);
const shape=size.outputs.find(({name})=>name==="out_sample")?.shape;
if(!size.picture||shape?.length!==4)damaged(INDEX_FILE,"samples something that is not a picture");
const picture={width:size.picture[0],height:size.picture[1]};
const image=own&&(await toPixels(own,picture));
const mask=settings.mask&&(await toPixels(await decodePicture(settings.mask,"mask"),picture));
const ids=sampling.text&&(await tokenize(artifact,sampling.text,settings,call.signal));
await stages.preload(
paintingStages(artifact,!!image).map((name)=>[name,sizeFor(artifact,name,picture,guidance)]),
call,
);
const job={
stages,
call,
request,
picture,
noise:new Noise(request.seed),
latent:shape.with(0,1),
batch:shape[0],
run:(name,inputs)=>stages.run(name,artifact.size(name,picture),inputs,call),
};
const inputs=sampling.text&&ids?await encodePrompts(job,sampling.text,ids,job.batch):{};
for(const{name,preset}of size.inputs){
const values=name==="guidance_scale"&&guidance!==undefined?[guidance]:preset;
if(values)inputs[name]=Float32Array.from(values);
}
const values=await denoise(job,size,await prepareStart(job,image,mask),inputs,settings.onStep);
if(!sampling.latents)return toImageData(values,picture);
const{scale,shift}=sampling.latents;
const latent_sample=values.map((value,at)=>{
const channel=Math.floor(at /(shape[2]*shape[3]));
return value / scale[channel%scale.length]+shift[channel%shift.length];
});
return toImageData((await job.run("vae_decoder",{latent_sample})).sample,picture);
}
async function load(url,options={}){
checkPlatform();
const artifact=await Artifact.open(url,options.signal??new AbortController().signal);
const{sampling,stages}=artifact.index;
const names=
options.stages??
(sampling?paintingStages(artifact,!!sampling.latents?.inpaints):stages.map(({name})=>name));
const model=new Model(artifact,options);
try{
await Model.preload(model,names,options);
}catch(error){
model.dispose();
throw error;
}
return model;
}
class Model{
#artifact;
#options;
#stages;
#disposal=new AbortController();
#queue=Promise.resolve();
constructor(artifact,options){
this.#artifact=artifact;
this.#options=options;
}
static preload(model,names,control){
const guidance=model.#artifact.index.sampling?.text?.default_guidance;
return model.#call(control,(stages,call)=>
stages.preload(
names.map((name)=>[name,sizeFor(stages.artifact,name,undefined,guidance)]),
call,
),
);
}
get info(){
const{architecture,stages,sampling}=this.#artifact.index;
const pictures=new Map(
sampling
?this.#artifact.stage("unet").sizes.map((size)=>[spellSize(size),size.picture??[0,0]])
:[],
);
const samplers=Object.entries(sampling?.samplers??{}).flatMap(([name,schedule])=>
typeof schedule==="string"?[]:name,
);
return{
architecture,
adapter:this.#stages?.gpu.description??"",
stages:Object.fromEntries(stages.map(({name})=>[name,shardBytes(this.#artifact,name)])),
sizes:[...pictures.values()].map(([width,height])=>({width,height})),
samplers:samplers.sort(
(a,b)=>Number(b===sampling?.default_sampler)-Number(a===sampling?.default_sampler),
),
steps:sampling?.default_steps??0,
guidance:sampling?.text?.default_guidance,
edits:!!sampling?.latents&&stages.some(({name})=>name==="vae_encoder"),
needsMask:!!sampling?.latents?.inpaints,
};
}
#call({signal,onProgress=this.#options.onProgress},work){
const own=AbortSignal.any([this.#disposal.signal,...(signal?[signal]:[])]);
const result=this.#queue.then(async()=>{
own.throwIfAborted();
if(!this.#stages||this.#stages.gpu.signal.aborted)this.#stages=await this.#open();
return work(this.#stages,{signal:AbortSignal.any([own,this.#stages.gpu.signal]),onProgress});
});
this.#queue=result.catch(()=>{});
return until(result,own);
}
async #open(){
this.#stages?.gpu.device.destroy();
const gpu=await Gpu.open(this.#options.variant);
try{
this.#disposal.signal.throwIfAborted();
return new Stages(gpu,this.#artifact,this.#options.cache??true);
}catch(error){
gpu.device.destroy();
throw error;
}
}
generate(settings={}){
const copy={...settings};
return this.#call(copy,(stages,call)=>paint(stages,copy,call));
}
async run(stage,inputs,control={}){
const{size,tensors}=matchInputs(this.#artifact.stage(stage),inputs);
return this.#call(control,(stages,call)=>stages.run(stage,size,tensors,call));
}
async unload(stage){
this.#artifact.stage(stage);
return this.#call({},async(stages)=>stages.unload((name)=>name===stage));
}
dispose(){
this.#disposal.abort(new DiffcError("disposed", "The model has been disposed of. Load it again."));
this.#stages?.gpu.device.destroy();
}
}
export { DiffcError, load };
